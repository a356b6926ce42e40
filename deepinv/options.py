"""The types and ranges of the jobs' arguments. Their defaults and meanings are in ``conf/``."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StrictBool,
    StrictInt,
    ValidationError,
    model_validator,
)

from deepinv.defaults import defaults_of, merged
from deepinv.errors import UserError
from deepinv.models.class_names import read_class_file


def _path_text(value: Any) -> Any:
    if value == "":
        raise ValueError("a path cannot be empty")
    return str(value) if type(value) is int else value  # YAML reads a folder called 7 as a number


def _callable_name(value: Any) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", repr(value))


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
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
Ratio = Annotated[Number, Field(gt=0, lt=1)]
Location = Annotated[Path, BeforeValidator(_path_text), AfterValidator(Path.expanduser)]
Auto = Literal["auto"]
ClassChoice = Annotated[list[StrictInt | str], Field(min_length=1)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class ModelOptions(Options):
    """How a network is fed and read. ``None`` leaves it to the network's metadata."""

    input_size: ImageSize | None
    mean: Annotated[list[Number], Field(min_length=1)] | None
    std: Annotated[list[Positive], Field(min_length=1)] | None
    classes: Annotated[
        Annotated[list[str], Field(min_length=2)] | None, BeforeValidator(read_class_file)
    ]
    crop: Annotated[Share, Field(gt=0)] | None
    resize: Annotated[Literal["crop", "stretch"] | None, AnyCase]
    channel_order: Annotated[Literal["rgb", "bgr"] | None, AnyCase]
    scale: Literal[1, 255] | None
    output: Annotated[str, AnyCase]


class TrainingOptions(Options):
    steps: Count
    batch_size: Annotated[BatchSize, Field(ge=2)]
    lr: Positive
    weight_decay: Weight
    shift: Shift
    flip: StrictBool


class CompressionOptions(Options):
    control: Literal["none", "noise", "pink", "real"]
    min_fidelity: Annotated[Weight, Field(le=100)] | None
    data: Location | None


class DistillOptions(CompressionOptions, TrainingOptions):
    temperature: Positive
    mix: Share
    micro_batch: Count | None
    pool_size: Count
    images: ImageCount | None
    feature_weight: Weight
    optimizer: Annotated[Literal["muon", "adamw"], AnyCase]
    inherit: StrictBool | Auto
    colour: Share
    backdrop: Share
    head_start: Share
    autocast: StrictBool


class DistillRequest(DistillOptions):
    """The same as a user gives them. What is ``auto`` follows from the teacher."""

    steps: Count | Auto  # type: ignore[assignment]
    batch_size: Annotated[BatchSize, Field(ge=2)] | Auto  # type: ignore[assignment]
    shift: Shift | Auto  # type: ignore[assignment]
    backdrop: Share | Auto  # type: ignore[assignment]
    images: ImageCount | Auto | None  # type: ignore[assignment]
    effort: Positive


class InversionOptions(Options):
    images: ImageCount
    classes: ClassChoice | None
    steps: Count
    batch_size: BatchSize
    micro_batch: Count | None
    shift: Shift
    flip: StrictBool


class InversionRequest(InversionOptions):
    """The same as a user gives them. ``auto`` steps follow from what shapes the images."""

    steps: Count | Auto  # type: ignore[assignment]
    effort: Positive


class RecoveryOptions(Options):
    """The training of a model that is pruned before it is quantized."""

    steps: Count | Auto
    batch_size: Annotated[BatchSize, Field(ge=2)] | Auto


class QuantizeOptions(CompressionOptions, InversionOptions):
    weight_bits: Literal[4, 8]
    activation_bits: Literal[8]
    target: Annotated[Literal["generic", "tensorrt"], AnyCase]
    recovery: RecoveryOptions | None

    @model_validator(mode="before")
    @classmethod
    def _with_budget(cls, values: Any) -> Any:
        """8-bit weights need little more than ranges. 4-bit ones are fitted to the images."""
        if not isinstance(values, dict):
            return values
        images, steps = (128, 96) if values.get("weight_bits") == 4 else (64, 32)
        budget = {"images": images, "steps": steps}
        return values | {key: one for key, one in budget.items() if values.get(key) == "auto"}


class TermOptions(Options):
    weight: Weight


class StatisticsTermOptions(TermOptions):
    layers: Literal["sum", "mean"]


class ClassTermOptions(TermOptions):
    margin: Weight


class DisagreementTermOptions(TermOptions):
    form: Literal["kl", "js"]
    temperature: Positive


class PriorTermOptions(TermOptions):
    form: Literal["scale_free", "published"]


class CustomTermOptions(TermOptions):
    """A user's own term. Further keys are the arguments of ``_target_``."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")


class LossOptions(Options):
    """The terms of the synthesis loss. Further keys are the user's own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, CustomTermOptions]
    statistics: StatisticsTermOptions
    class_: ClassTermOptions = Field(alias="class")
    disagreement: DisagreementTermOptions
    total_variation: PriorTermOptions
    image_norm: PriorTermOptions
    jvp: TermOptions


class Recipe(Options):
    """A way to synthesise images. The first four keys time the rounds of a distillation."""

    every: Count
    steps: Count
    warmup_rounds: Annotated[int, Field(strict=True, ge=0)]
    batch_size: Annotated[BatchSize, Field(ge=2)]
    source: str
    lr: Positive
    terms: LossOptions


class GeneratorRecipe(Recipe):
    source: Literal["generator"]
    width: Count
    latent_lr: Weight
    meta_lr: Weight


def _ends_at_full_size(stages: list[tuple[float, float]]) -> list[tuple[float, float]]:
    if not stages or stages[-1][0] != 1:
        raise ValueError("the last stage must have scale 1")
    return stages


class StagedRecipe(Recipe):
    stages: Annotated[list[tuple[Share, Positive]], AfterValidator(_ends_at_full_size)] | Auto
    min_size: Count


class PyramidRecipe(StagedRecipe):
    source: Literal["pixels"]
    final_lr: Share | Auto
    momentum: Shift | Auto
    weight_decay: Weight
    zoom: Shift
    rotation: Weight
    colour: Share
    noise: Weight
    start: Weight
    window: Weight
    vary_small: StrictBool
    large: Literal["calibration"] | None


class PixelRecipe(StagedRecipe):
    source: Literal["plain_pixels"]


class ImagesFromFolder(Options):
    source: Literal["folder"]
    data: Location | None


def _given(changes: dict[str, Any]) -> dict[str, Any]:
    return {k: _given(v) if isinstance(v, dict) else v for k, v in changes.items() if v is not None}


def _filled(recipe: dict[str, Any], name: str) -> dict[str, Any]:
    """The recipe called ``name``, with the values that ``recipe`` gives."""
    defaults = defaults_of(f"synthesis/{name}")
    return merged(defaults, _given(recipe)) | {"source": defaults["source"]}


def _with_source_defaults(recipe: Any) -> Any:
    """A change of ``source`` alone, in the automatic recipe, means that source's own defaults."""
    if isinstance(recipe, dict) and recipe.get("source") == "generator" and "width" in recipe:
        return _filled(recipe, "generator") if recipe["width"] is None else recipe
    return recipe


class AutomaticRecipe(Options):
    """Changes to whichever recipe suits the teacher. ``None`` changes nothing."""

    model_config = ConfigDict(extra="allow")
    source: Literal["auto"]

    @model_validator(mode="after")
    def _check(self) -> "AutomaticRecipe":
        self.chosen(is_tiny=True)
        return self

    def chosen(self, *, is_tiny: bool) -> GeneratorRecipe | PyramidRecipe:
        own = self.model_dump()
        if is_tiny or _given(own).keys() - PyramidRecipe.model_fields.keys():
            return GeneratorRecipe.model_validate(_filled(own, "generator"))
        return PyramidRecipe.model_validate(_filled(own, "fields"))


class StatisticsOptions(Options):
    scope: Literal["global", "replica"]
    divergence: Literal["kl", "l2"]
    first_layer_weight: Weight
    targets: Location | None
    carry: Share


class JvpOptions(Options):
    kind: Literal["norm", "match", "none"]
    weight: Weight
    every: Count


class EvalOptions(Options):
    data: Location | None
    every: Count
    batch_size: Count
    holdout: Annotated[int, Field(strict=True, ge=0, le=4096)]
    metric: Annotated[str | Callable[..., Any], PlainSerializer(_callable_name)] | None


class JobOptions(Options):
    """What every job takes, beside the options of its own kind."""

    synthesis: Annotated[
        GeneratorRecipe | PyramidRecipe | PixelRecipe | ImagesFromFolder | AutomaticRecipe,
        Field(discriminator="source"),
        BeforeValidator(_with_source_defaults),
    ]
    statistics: StatisticsOptions
    jvp: JvpOptions
    eval: EvalOptions
    seed: StrictInt
    precision: Literal["auto", "fp64", "fp32", "bf16", "fp16"]
    log_every: Count
    controls: StrictBool
    share_real_images: StrictBool
    compile: StrictBool | Literal["auto", "cuda_graphs"]


class _PruneOptions(Options):
    ratio: Ratio


Schema = TypeVar("Schema", bound=Options)
_CHOICE = re.compile(r"constrained-|function-|bool$")  # how pydantic names a member of a union
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")


def validated(
    schema: type[Schema], values: Any, name: Callable[[list[str]], str] = ".".join
) -> Schema:
    """Check nested dicts against ``schema``. The error has the ``name`` of each key that fails."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            path = [str(part) for part in fault["loc"]]
            if (field := schema.model_fields.get(path[0] if path else "")) and field.discriminator:
                del path[1:2]  # the name by which pydantic chose the schema
            if path[-1:] == ["literal['auto']"]:  # the other choice of the same key says more
                continue
            path[1:] = [part for part in path[1:] if not _CHOICE.match(part)]
            reason = "no such key" if fault["type"] == "extra_forbidden" else fault["msg"]
            if isinstance(fault["input"], str) and _NUMBER.fullmatch(fault["input"]):
                reason += ", without quotes" * (fault["type"] in ("int_type", "float_type"))
            given = "" if fault["type"] == "missing" else f"={fault['input']}"
            faults.append(f"{name(path)}{given}: {reason[0].lower()}{reason[1:]}")
        raise UserError("; ".join(faults)) from error


def checked_ratio(ratio: Any) -> float:
    return validated(_PruneOptions, {"ratio": ratio}).ratio
