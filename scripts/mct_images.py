"""Images from Sony's model-compression-toolkit, for compare_mct.py. Run in MCT's own environment.

python scripts/mct_images.py TIMM_NAME IMAGES SECONDS FILE
"""

import sys
import time

import model_compression_toolkit as mct
import timm
import torch
from safetensors.torch import save_file


def generate(
    model: torch.nn.Module, count: int, size: int, steps: int
) -> tuple[torch.Tensor, float]:
    settings = mct.data_generation.get_pytorch_data_generation_config(n_iter=steps)
    started = time.perf_counter()
    images = mct.data_generation.pytorch_data_generation_experimental(model, count, size, settings)
    return torch.cat(images).detach().cpu(), time.perf_counter() - started


def main() -> None:
    name, count, seconds, file = sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), sys.argv[4]
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=True).eval()
    size = timm.data.resolve_model_data_config(model)["input_size"][-1]
    _, short, long = (generate(model, count, size, steps)[1] for steps in (1, 1, 6))
    steps = max(1, round(seconds / ((long - short) / 5)))  # its set-up is not charged to it
    images, took = generate(model, count, size, steps)
    save_file(
        {"normalised": images.contiguous()}, file, {"steps": str(steps), "seconds": str(took)}
    )


if __name__ == "__main__":
    main()
