"""Images from Sony's model-compression-toolkit, for compare_mct.py. Run in MCT's own environment.

python benchmarks/mct_images.py TIMM_NAME IMAGES FILE
"""

import sys
import time

import model_compression_toolkit as mct
import timm
import torch
from safetensors.torch import save_file


def main() -> None:
    name, count, file = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=True).eval()
    size = timm.data.resolve_model_data_config(model)["input_size"][-1]
    settings = mct.data_generation.get_pytorch_data_generation_config()
    started = time.perf_counter()
    batches = mct.data_generation.pytorch_data_generation_experimental(model, count, size, settings)
    images = torch.cat(batches).detach().cpu().contiguous()
    cost = {"steps": str(settings.n_iter), "seconds": str(time.perf_counter() - started)}
    save_file({"normalised": images}, file, cost)


if __name__ == "__main__":
    main()
