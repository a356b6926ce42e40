"""The settings that tasks share, each with its type, its default and its meaning.

A task's own keys are in its module, in ``jobs/tasks/``. A key whose default is ``AUTO`` depends on
the model or on other keys, and gets its value in the plan. A key that was given is one that
pydantic counts as set. This module loads without PyTorch.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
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

from deepinv.errors import UserError
from deepinv.models.class_files import read_class_file
from deepinv.trees import Key, Tree, merged

AUTO: Any = "auto"


def conf_folder() -> Path:
    """``conf/``, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


@cache
def recipes() -> dict[str, Tree]:
    """The contents of ``conf/recipes.yaml``, each over the recipe that it extends."""
    found: dict[str, Tree] = {}
    for name, recipe in yaml.safe_load((conf_folder() / "recipes.yaml").read_bytes()).items():
        base = found[recipe.pop("extends")] if "extends" in recipe else {}
        found[name] = merged(base, recipe)
    return found


def _path_text(value: Any) -> Any:
    if value == "":
        raise ValueError("a path cannot be empty")
    return str(value) if type(value) is int else value  # YAML reads a folder called 7 as a number


def _two_dimensional(size: Any) -> Any:
    if isinstance(size, list | tuple) and len(size) != 3:
        raise ValueError(
            "jobs take 2-D images, as [channels, height, width]. The library's FeatureStatistics, "
            "jvp and ntk take any shape"
        )
    return size


def _ends_at_full_size(stages: list[tuple[float, float]]) -> list[tuple[float, float]]:
    if not stages or stages[-1][0] != 1:
        raise ValueError("the last stage must have scale 1")
    return stages


def _is_recipe(name: str) -> str:
    if name not in recipes():
        raise ValueError(f"choose one of {', '.join(sorted(recipes()))}")
    return name


def _as_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _as_globs(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _callable_name(value: Any) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Count = Annotated[int, Field(strict=True, gt=0)]
Side = Annotated[Count, Field(le=8192)]
ImageSize = tuple[Annotated[Count, Field(le=1024)], Side, Side]
ImageCount = Annotated[Count, Field(le=10_000_000)]
MAX_BATCH_SIZE = 65_536
BatchSize = Annotated[Count, Field(le=MAX_BATCH_SIZE)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Weight = Annotated[Number, Field(ge=0)]
Share = Annotated[Weight, Field(le=1)]
Shift = Annotated[Weight, Field(lt=1)]
Ratio = Annotated[Number, Field(gt=0, lt=1)]
Location = Annotated[Path, BeforeValidator(_path_text), AfterValidator(Path.expanduser)]
ClassChoice = Annotated[list[StrictInt | str], Field(min_length=1)]
Globs = Annotated[list[str], BeforeValidator(_as_globs)]
Function = Annotated[str | Callable[..., Any], PlainSerializer(_callable_name, when_used="json")]
Source = Literal["fashion", "timm", "torchvision", "huggingface", "custom", "onnx"]
Target = Literal["generic", "litert", "onnxruntime", "openvino", "tensorrt"]
ROLES = ("model", "student", "verifier", "prior")


class Options(BaseModel):
    """A section of the settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _only_given(cls, values: Any) -> Any:
        """``None`` and ``auto`` leave a key to its default."""
        if not isinstance(values, Mapping):
            return values
        defaults = {field.alias or name: field.default for name, field in cls.model_fields.items()}

        def asks_for_default(key: str, value: Any) -> bool:
            if key not in defaults:
                return False
            return value is None or (defaults[key] is AUTO and str(value).lower() == AUTO)

        return {key: value for key, value in values.items() if not asks_for_default(key, value)}

    def given(self, mode: str = "python") -> Tree:
        """The keys that are set, as nested dicts."""
        return self.model_dump(mode=mode, by_alias=True, exclude_unset=True)


class ModelOptions(Options):
    """How a network is fed and read. What is not given comes from the network's metadata."""

    input_size: Annotated[ImageSize, BeforeValidator(_two_dimensional)] | None = None
    # For each channel, in the network's own order and scale.
    mean: Annotated[list[Number], Field(min_length=1)] | None = None
    std: Annotated[list[Positive], Field(min_length=1)] | None = None
    channel_order: Annotated[Literal["rgb", "bgr"] | None, AnyCase] = None
    scale: Literal[1, 255] | None = None  # the value of white before mean and std apply
    check_preprocessing: StrictBool = True  # stop where the model's weights contradict those
    output: Annotated[str, AnyCase] = AUTO  # the name of a kind in models/outputs/
    # The names of the classes, in the order of the outputs: a list, or a file.
    classes: Annotated[
        Annotated[list[str], Field(min_length=2)] | None, BeforeValidator(read_class_file)
    ] = None
    resize: Annotated[Literal["crop", "stretch"] | None, AnyCase] = None  # how photographs fit
    crop: Annotated[Share, Field(gt=0)] | None = None  # the central share of them that is kept


class WeightOptions(Options):
    """A network whose weights may come from a checkpoint."""

    pretrained: StrictBool = AUTO  # load the source's weights, unless the job trains the network
    weights: Location | None = None  # a checkpoint to load instead; for onnx, the file
    weights_key: str | None = None  # which set of weights in it, as a key or a prefix
    trust_pickle: StrictBool = False  # let that checkpoint run code as it loads


class NamedNetworkOptions(WeightOptions, ModelOptions):
    """A network that a library builds by its name."""

    name: str | None = None  # the architecture or checkpoint, as the source calls it
    options: dict[str, Any] = Field(default_factory=dict)  # keywords for the source


class CustomNetworkOptions(WeightOptions, ModelOptions):
    """A network that the user's own function builds."""

    factory: str | None = None  # file.py:function or module:function
    options: dict[str, Any] = Field(default_factory=dict)  # keywords for it


class OnnxFileOptions(WeightOptions, ModelOptions):
    """A network in the ONNX file ``weights``."""

    # If it has more inputs than the images: each one's value for one image, by name.
    inputs: dict[str, Annotated[Any, BeforeValidator(_as_list)]] | None = None


NETWORK_SOURCES: dict[str, type[Options]] = {
    "fashion": NamedNetworkOptions,
    "timm": NamedNetworkOptions,
    "torchvision": NamedNetworkOptions,
    "huggingface": NamedNetworkOptions,
    "custom": CustomNetworkOptions,
    "onnx": OnnxFileOptions,
    "pruned": WeightOptions,
}


class NetworkOptions(OnnxFileOptions, CustomNetworkOptions, NamedNetworkOptions):
    """Where a network comes from, unless it is passed as a module.

    A request may have the keys of any source. The plan keeps those of the one that is chosen.
    """

    source: Literal["none", "pruned", Source] = AUTO  # custom if there is a factory


class StudentOptions(NetworkOptions):
    ratio: Ratio | None = None  # with student=pruned, another name for task.ratio


class ViewOptions(Options):
    """How images are varied before a network sees them."""

    shift: Shift = AUTO  # images move by up to this share of their size
    flip: StrictBool = AUTO  # mirror half of the images, unless that changes the model's answers


class TrainingOptions(ViewOptions):
    """How a network is trained. The batch size counts the images of all ranks together."""

    steps: Count = AUTO  # the learning rate's schedule scales to it
    batch_size: Annotated[BatchSize, Field(ge=2)] = AUTO
    lr: Positive = AUTO  # the peak of the schedule
    weight_decay: Weight = AUTO
    # Whether BatchNorm covers all ranks' images. If not, each rank normalises its own.
    sync_batchnorm: StrictBool = AUTO


class StudentTraining(TrainingOptions):
    """How a student, or a pruned model, learns from the original."""

    optimizer: Annotated[Literal["muon", "adamw"], AnyCase] = "muon"  # Muon takes only matrices
    temperature: Positive = 6.0
    feature_weight: Weight = 150.0  # of matching the teacher's feature maps beside its outputs
    hint_every: Count = AUTO  # steps between fits of the adapters from a new student's feature maps
    colour: Share = 0.3  # contrast changes by up to this share, and the tint with it
    mix: Share = 0.5  # each image is blended with up to this much of another
    backdrop: Share = AUTO  # the share of images that are cut out and set on a plain background


class ImageSetOptions(ViewOptions):
    """How a fixed number of images is synthesised."""

    images: ImageCount = AUTO
    classes: ClassChoice | None = None  # indices or names, which take turns. By default all
    steps: Count = AUTO  # for each group
    batch_size: BatchSize = AUTO  # the images in a group, which share one statistics loss
    # The most images that a rank passes through the model at once: part of a group, or several.
    micro_batch: Count | None = None


class QuantizationOptions(Options):
    """The integer file that a quantization writes."""

    weight_bits: Literal[4, 8] = 8  # the first and the last layer always keep 8
    activation_bits: Literal[8] = 8
    target: Annotated[Target, AnyCase] = "generic"  # the runtime that the file is for
    integer_only: bool = False  # leave no float operator in the file, as many NPUs demand


class TermOptions(Options):
    weight: Weight = AUTO


class StatisticsTermOptions(TermOptions):
    layers: Literal["sum", "mean"] = AUTO


class ClassTermOptions(TermOptions):
    margin: Weight = AUTO


class DisagreementTermOptions(TermOptions):
    form: Literal["kl", "js"] = AUTO
    temperature: Positive = AUTO


class PriorTermOptions(TermOptions):
    form: Literal["scale_free", "published"] = AUTO


class CustomTermOptions(TermOptions):
    """A term that ``_target_`` names. Further keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(AUTO, alias="_target_")


class LossOptions(Options):
    """The terms of the synthesis loss, which docs/inversion.md describes. Further keys add more."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, CustomTermOptions]
    statistics: StatisticsTermOptions = StatisticsTermOptions()
    class_: ClassTermOptions = Field(ClassTermOptions(), alias="class")
    disagreement: DisagreementTermOptions = DisagreementTermOptions()
    total_variation: PriorTermOptions = PriorTermOptions()
    image_norm: PriorTermOptions = PriorTermOptions()
    jvp: TermOptions = TermOptions()


class OptimisedOptions(Options):
    """What every recipe has whose images are optimised."""

    lr: Positive = AUTO
    terms: LossOptions = LossOptions.model_validate({})


class RoundOptions(Options):
    """How a distillation or a pruning adds images to its pool. Other tasks have task.steps."""

    every: Count = AUTO  # the student's steps for each new group of images
    steps: Count = AUTO  # of synthesis, for each group
    warmup_rounds: Annotated[int, Field(strict=True, ge=0)] = AUTO  # whose images are not kept
    batch_size: Annotated[BatchSize, Field(ge=2)] = AUTO  # the images in a group
    groups: Count = AUTO  # how many groups one round makes, side by side on the ranks


class StagedOptions(OptimisedOptions, RoundOptions):
    """A recipe in which the model sees the images at a smaller size first."""

    # Pairs of a scale and its share of the steps.
    stages: Annotated[list[tuple[Share, Positive]], AfterValidator(_ends_at_full_size)] = AUTO
    min_size: Count = AUTO  # no stage makes a side shorter than this


class PyramidOptions(StagedOptions):
    """Each image is a sum of grids, from coarse to fine, and its views are distorted."""

    final_lr: Share = AUTO  # as a share of lr
    momentum: Shift = AUTO  # Adam's first beta
    weight_decay: Weight = AUTO
    start: Weight = AUTO  # the contrast of the colour field that an image starts from
    window: Weight = AUTO  # how strongly the border is hidden at first, to centre the objects
    vary_small: StrictBool = AUTO  # below 224 pixels, adapt start, window and the class term
    zoom: Shift = AUTO  # a view loses up to this share of each side
    rotation: Weight = AUTO  # in radians
    colour: Share = AUTO  # contrast changes by up to this share, and the tint with it
    noise: Weight = AUTO  # its standard deviation


class GeneratorOptions(OptimisedOptions, RoundOptions):
    """The images come from a small network, which is trained with them."""

    width: Count = AUTO  # its channels
    latent_lr: Weight = AUTO
    meta_lr: Weight = AUTO  # above 0, each group starts from meta-learned weights


class FolderOptions(Options):
    """The images of an earlier job stand in for synthesis."""

    data: Location | None = None  # the run folder of a task=invert


IMAGE_SOURCES: dict[str, type[Options]] = {
    "pixels": PyramidOptions,
    "plain_pixels": StagedOptions,
    "drawn": StagedOptions,
    "generator": GeneratorOptions,
    "folder": FolderOptions,
    "tensor": Options,
}


class Recipe(FolderOptions, GeneratorOptions, PyramidOptions):
    """How images are made. ``recipe`` names the entry of ``conf/recipes.yaml`` that fills it.

    A request may have the keys of any source. The plan keeps those of the one that is chosen.
    """

    recipe: Annotated[str, AfterValidator(_is_recipe)] = AUTO
    # The plan chooses tensor for the caller's own images.
    source: Literal["pixels", "plain_pixels", "drawn", "generator", "folder", "tensor"] = AUTO

    @property
    def is_optimised(self) -> bool:
        return issubclass(IMAGE_SOURCES.get(self.source, Options), OptimisedOptions)


class StatisticsOptions(Options):
    scope: Literal["global", "replica"] = "global"  # merge the ranks' moments, or their losses
    divergence: Literal["kl", "l2"] = "kl"  # kl is scale-free. l2 needs a weight for each model
    first_layer_weight: Weight = 1.0
    targets: Location | None = None  # saved moments, to match in place of the running statistics
    any_model: StrictBool = False  # take a file measured with other weights or preprocessing
    carry: Share = 0.0  # the most that earlier batches weigh in the moments


class JvpOptions(Options):
    kind: Literal["norm", "match", "none"] = AUTO  # norm for a student, none after a cut
    weight: Weight = 0.001
    output_scale: Weight = AUTO  # its factor on the outputs, which then count as ten logits do
    every: Count = 4  # the penalty runs on every k-th step, at k times the weight


class EvalOptions(Options):
    data: Location | None = None  # real images to score on. The bundled model has its own
    every: Count = 500  # training steps between scores and image grids
    batch_size: Count = 64  # for each rank
    holdout: Annotated[int, Field(strict=True, ge=0, le=4096)] = AUTO  # images for the verdict
    metric: Function | None = None  # maps (model, eval.data) to a score. Higher is better


class HardwareOptions(Options):
    """The machines that the plan sizes a job for. By default they are those that it runs on."""

    gpus: Annotated[int, Field(strict=True, ge=0, le=65_536)] = AUTO  # in all. 0 plans for a CPU
    gpu_memory: Positive = AUTO  # of each, in GB


Section = TypeVar("Section", bound=Options)
_CHOICE = re.compile(r"constrained-|function-|literal\[|bool$")  # pydantic's names for a union
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")


def _reason(fault: Mapping[str, Any]) -> str:
    """What pydantic found wrong with a value, to follow a colon."""
    if fault["type"] == "extra_forbidden":
        return "no such key"
    reason = fault["msg"][0].lower() + fault["msg"][1:]
    is_quoted_number = isinstance(fault["input"], str) and _NUMBER.fullmatch(fault["input"])
    if is_quoted_number and fault["type"] in ("int_type", "float_type"):
        return f"{reason}, without quotes"
    return reason


def validated(schema: type[Section], values: Any, name: Callable[[Key], str] = ".".join) -> Section:
    """Check nested dicts against ``schema``. The error has the ``name`` of each key that fails."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        reasons: dict[str, str] = {}
        for fault in error.errors():
            key = tuple(str(part) for part in fault["loc"] if not _CHOICE.match(str(part)))
            subject = name(key) if fault["type"] == "missing" else f"{name(key)}={fault['input']}"
            reasons.setdefault(subject, _reason(fault))
        message = "; ".join(f"{subject}: {reason}" for subject, reason in reasons.items())
        raise UserError(message) from error
