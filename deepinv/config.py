"""The types and ranges of the settings. Their defaults and meanings are in ``conf/``.

A key has a default here only so that the ``config.yaml`` of an older run still parses.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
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


def config_folder() -> Path:
    """``conf/``, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def defaults_of(name: str) -> dict[str, Any]:
    """The keys of one file in ``conf/``, such as ``task/invert``."""
    settings = yaml.safe_load((config_folder() / f"{name}.yaml").read_text(encoding="utf-8"))
    return {key: value for key, value in settings.items() if key != "defaults"}


def _path_text(value: Any) -> Any:
    if value == "":
        raise ValueError("a path cannot be empty")
    return str(value) if type(value) is int else value  # Hydra reads output_dir=7 as a number


Count = Annotated[int, Field(strict=True, gt=0)]
Side = Annotated[Count, Field(le=8192)]
ImageSize = tuple[Annotated[Count, Field(le=1024)], Side, Side]
ImageCount = Annotated[Count, Field(le=10_000_000)]
BatchSize = Annotated[Count, Field(le=65_536)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Weight = Annotated[Number, Field(ge=0)]
Share = Annotated[Weight, Field(le=1)]
Shift = Annotated[Weight, Field(lt=1)]
Location = Annotated[Path, BeforeValidator(_path_text), AfterValidator(Path.expanduser)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


Schema = TypeVar("Schema", bound=Section)


class Model(Section):
    source: Literal["fashion", "timm", "torchvision", "huggingface", "custom"]
    name: str | None
    factory: str | None
    options: dict[str, Any]
    pretrained: StrictBool
    weights: Location | None
    trust_pickle: StrictBool
    input_size: ImageSize | None
    mean: Annotated[list[Number], Field(min_length=1)] | None
    std: Annotated[list[Positive], Field(min_length=1)] | None
    classes: Annotated[list[str], Field(min_length=2)] | None
    crop: Annotated[Share, Field(gt=0)] | None = None


class Verifier(Model):
    source: Literal["none", "fashion", "timm", "torchvision", "huggingface", "custom"]  # type: ignore[assignment]


class Student(Model):
    source: Literal["none", "pruned", "fashion", "timm", "torchvision", "huggingface", "custom"]  # type: ignore[assignment]
    ratio: Annotated[Number, Field(gt=0, lt=1)] | None = None


class Training(Section):
    steps: Count
    batch_size: Annotated[BatchSize, Field(ge=2)]
    lr: Positive
    weight_decay: Weight
    shift: Shift
    flip: StrictBool
    data: Location | None


class Distill(Training):
    name: Literal["distill"]
    temperature: Positive
    mix: Share
    micro_batch: Count | None = None
    pool_size: Count
    images: ImageCount | None = None
    feature_weight: Weight = 0.0
    control: Literal["none", "noise", "real"]


class Pretrain(Training):
    name: Literal["pretrain"]
    data: Location


class Making(Section):
    images: ImageCount
    classes: Annotated[list[StrictInt | str], Field(min_length=1)] | None
    steps: Count
    batch_size: BatchSize
    micro_batch: Count | None
    shift: Shift
    flip: StrictBool


class Invert(Making):
    name: Literal["invert"]


class Quantize(Making):
    name: Literal["quantize"]
    weight_bits: Literal[4, 8]
    activation_bits: Literal[8]
    control: Literal["none", "noise", "real"]
    data: Location | None


class Inspect(Section):
    name: Literal["inspect"]
    data: Location | None
    batch_size: BatchSize
    micro_batch: Count | None


class Ntk(Section):
    name: Literal["ntk"]
    data: Location | None
    images: Count
    kind: Literal["trace", "diagonal", "full"]
    classes: Annotated[list[StrictInt | str], Field(min_length=1)] | None
    micro_batch: Count | None


class Term(Section):
    weight: Weight


class StatisticsTerm(Term):
    layers: Literal["sum", "mean"] = "sum"


class ClassTerm(Term):
    margin: Weight = 0.0


class DisagreementTerm(Term):
    form: Literal["kl", "js"] = "kl"
    temperature: Positive = 1.0


class PriorTerm(Term):
    form: Literal["scale_free", "published"] = "scale_free"


class OwnTerm(Term):
    """Further keys are the arguments of ``_target_``."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")


class Terms(Section):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, OwnTerm]
    statistics: StatisticsTerm
    class_: ClassTerm = Field(alias="class")
    disagreement: DisagreementTerm
    total_variation: PriorTerm = PriorTerm(weight=0)
    image_norm: PriorTerm = PriorTerm(weight=0)
    jvp: Term = Term(weight=0)


class Synthesis(Section):
    source: str
    every: Count
    steps: Count
    warmup_rounds: Annotated[int, Field(strict=True, ge=0)]
    batch_size: Annotated[BatchSize, Field(ge=2)]
    lr: Positive
    terms: Terms


class Generator(Synthesis):
    source: Literal["generator"] = "generator"
    width: Count
    latent_lr: Weight
    meta_lr: Weight = 0.0


def _ends_at_full_size(stages: list[tuple[float, float]]) -> list[tuple[float, float]]:
    if not stages or stages[-1][0] != 1:
        raise ValueError("the last stage must have scale 1")
    return stages


class Staged(Synthesis):
    stages: Annotated[list[tuple[Share, Positive]], AfterValidator(_ends_at_full_size)]
    min_size: Count


class Pixels(Staged):
    source: Literal["pixels"]
    weight_decay: Weight
    zoom: Shift
    rotation: Weight
    colour: Share
    noise: Weight


class PlainPixels(Staged):
    source: Literal["plain_pixels"]


class Folder(Section):
    source: Literal["folder"]
    data: Location | None


AnySynthesis = Annotated[
    Generator | Pixels | PlainPixels | Folder,
    Field(discriminator="source"),
    BeforeValidator(lambda keys: {"source": "generator", **keys} if type(keys) is dict else keys),
]


class Statistics(Section):
    scope: Literal["global", "replica"]
    divergence: Literal["kl", "l2"]
    first_layer_weight: Weight = 1.0
    targets: Location | None = None
    carry: Share = 0.0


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
    group: str | None = None
    artifacts: StrictBool = False


class Config(Section):
    task: Annotated[
        Distill | Pretrain | Invert | Inspect | Quantize | Ntk, Field(discriminator="name")
    ]
    model: Model
    student: Student
    verifier: Verifier | None = None
    synthesis: AnySynthesis
    statistics: Statistics
    jvp: Jvp
    eval: Eval
    wandb: Wandb
    output_dir: Location | None
    seed: StrictInt
    precision: Literal["auto", "fp64", "fp32", "bf16", "fp16"]
    log_every: Count
    checkpoint_every: Count = 100
    controls: StrictBool = False
    compile: StrictBool | Literal["auto", "cuda_graphs"] = "auto"


def checked(schema: type[Schema], settings: Any) -> Schema:
    """Check plain nested dicts against a schema, and name every key and value that fails."""
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            path = [str(part) for part in fault["loc"]]
            if path[:1] in (["task"], ["synthesis"]):
                del path[1:2]  # the name by which pydantic chose the schema
            key = ".".join(path)
            reason = "no such key" if fault["type"] == "extra_forbidden" else fault["msg"]
            setting = key if fault["type"] == "missing" else f"{key}={fault['input']}"
            faults.append(f"{setting}: {reason[0].lower()}{reason[1:]}")
        raise JobError("; ".join(faults)) from error


def parse(settings: Any) -> Config:
    return checked(Config, settings)
