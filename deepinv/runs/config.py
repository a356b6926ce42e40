"""The schema of the command line's config: the jobs' options, and what only it has."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from deepinv.options import (
    AnyCase,
    Auto,
    BatchSize,
    ClassChoice,
    Count,
    DistillRequest,
    InversionOptions,
    InversionRequest,
    JobOptions,
    Location,
    ModelOptions,
    Options,
    QuantizeOptions,
    Ratio,
    TrainingOptions,
    validated,
)
from deepinv.runs.migration import migrate

Source = Literal["fashion", "timm", "torchvision", "huggingface", "custom", "onnx"]


class ModelConfig(ModelOptions):
    source: Source
    name: str | None
    factory: str | None
    options: dict[str, Any]
    pretrained: StrictBool
    weights: Location | None
    weights_key: str | None
    trust_pickle: StrictBool


class OptionalModelConfig(ModelConfig):
    source: Literal["none", Source]  # type: ignore[assignment]


class StudentConfig(ModelConfig):
    source: Literal["none", "pruned", Source]  # type: ignore[assignment]
    ratio: Ratio | None


class DistillConfig(DistillRequest):
    name: Literal["distill"]


class PretrainConfig(TrainingOptions):
    name: Literal["pretrain"]
    data: Location


class InvertConfig(InversionRequest):
    name: Literal["invert"]


class QuantizeConfig(QuantizeOptions):
    name: Literal["quantize"]


class CalibrateConfig(InversionOptions):
    name: Literal["calibrate"]
    layout: Annotated[Literal["auto", "nchw", "nhwc"], AnyCase]


class InspectConfig(Options):
    name: Literal["inspect"]
    data: Location | None
    batch_size: BatchSize
    micro_batch: Count | None


class NtkConfig(Options):
    name: Literal["ntk"]
    data: Location | None
    images: Count
    kind: Literal["trace", "diagonal", "full"]
    classes: ClassChoice | None
    micro_batch: Count | None


class WandbConfig(Options):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None
    entity: str | None
    name: str | None
    group: str | None
    artifacts: StrictBool


class Config(JobOptions):
    task: Annotated[
        DistillConfig
        | PretrainConfig
        | InvertConfig
        | InspectConfig
        | QuantizeConfig
        | CalibrateConfig
        | NtkConfig,
        Field(discriminator="name"),
    ]
    model: ModelConfig
    student: StudentConfig
    verifier: OptionalModelConfig | None
    prior: OptionalModelConfig | None
    wandb: WandbConfig
    output_dir: Location | None
    checkpoint_every: Count | Auto


def parse(settings: Any) -> Config:
    """Check nested dicts, which any release may have written, and name every key that fails."""
    return validated(Config, migrate(settings))


def with_eval_data(config: Config) -> Config:
    """``config``, in which the bundled images stand in for ``eval.data`` of the bundled model."""
    if config.eval.data or config.model.source != "fashion":
        return config
    from deepinv.models.fashion import TEST_IMAGES  # a config is checked without PyTorch

    return config.model_copy(update={"eval": config.eval.model_copy(update={"data": TEST_IMAGES})})
