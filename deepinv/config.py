"""The types and ranges of the settings. Their defaults and meanings are in ``conf/``."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
)

from deepinv.errors import JobError


def _path_text(value: Any) -> Any:
    if value == "":
        raise ValueError("a path cannot be empty")
    return str(value) if type(value) is int else value  # Hydra reads output_dir=7 as a number


Count = Annotated[int, Field(strict=True, gt=0)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Weight = Annotated[Number, Field(ge=0)]
Location = Annotated[Path, BeforeValidator(_path_text), AfterValidator(Path.expanduser)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Model(Section):
    source: Literal["fashion", "timm", "torchvision", "huggingface", "custom"]
    name: str | None
    factory: str | None
    options: dict[str, Any]
    pretrained: StrictBool
    weights: Location | None
    trust_pickle: StrictBool
    input_size: tuple[Count, Count, Count] | None
    mean: Annotated[list[Number], Field(min_length=1)] | None
    std: Annotated[list[Positive], Field(min_length=1)] | None
    classes: Annotated[list[str], Field(min_length=2)] | None


class Training(Section):
    steps: Count
    batch_size: Annotated[Count, Field(ge=2)]
    lr: Positive
    weight_decay: Weight
    shift: Annotated[Weight, Field(lt=1)]
    flip: StrictBool
    data: Location | None


class Distill(Training):
    name: Literal["distill"]
    temperature: Positive
    mix: Annotated[Weight, Field(le=1)]
    pool_size: Count
    control: Literal["none", "noise", "real"]


class Pretrain(Training):
    name: Literal["pretrain"]
    data: Location


class Term(Section):
    weight: Weight


class Terms(Section):
    statistics: Term
    class_: Term = Field(alias="class")
    disagreement: Term


class Synthesis(Section):
    every: Count
    steps: Count
    warmup_rounds: Annotated[int, Field(strict=True, ge=0)]
    batch_size: Annotated[Count, Field(ge=2)]
    width: Count
    lr: Positive
    latent_lr: Weight
    terms: Terms


class Statistics(Section):
    scope: Literal["global", "replica"]
    divergence: Literal["kl", "l2"]


class Jvp(Section):
    kind: Literal["norm", "match", "none"]
    weight: Weight
    every: Count


class Eval(Section):
    data: Location | None
    every: Count
    batch_size: Count


class Wandb(Section):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")]
    entity: str | None
    name: str | None


class Config(Section):
    task: Annotated[Distill | Pretrain, Field(discriminator="name")]
    model: Model
    student: Model
    synthesis: Synthesis
    statistics: Statistics
    jvp: Jvp
    eval: Eval
    wandb: Wandb
    output_dir: Location | None
    seed: StrictInt
    precision: Literal["auto", "fp64", "fp32", "bf16", "fp16"]
    log_every: Count


def parse(settings: Any) -> Config:
    """Check plain nested dicts against the schema, and name every key and value that fails."""
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            path = [str(part) for part in fault["loc"]]
            if path[:1] == ["task"]:
                del path[1:2]  # the task's name, by which pydantic chose the schema
            key = ".".join(path)
            reason = "no such key" if fault["type"] == "extra_forbidden" else fault["msg"]
            setting = key if fault["type"] == "missing" else f"{key}={fault['input']}"
            faults.append(f"{setting}: {reason[0].lower()}{reason[1:]}")
        raise JobError("; ".join(faults)) from error
