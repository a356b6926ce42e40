"""Every setting of a job, with its type, its default and its meaning.

The command line and the Python functions both fill ``Settings``. A key whose default is ``AUTO``
depends on the model or on other keys, and gets its value in ``jobs/plan.py``. A key that was given
is one that pydantic counts as set. This module loads without PyTorch.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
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
from deepinv.models.class_names import read_class_file

AUTO: Any = "auto"
Tree = dict[str, Any]
Key = tuple[str, ...]


def conf_folder() -> Path:
    """``conf/``, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Tree:
    """``base`` with ``changes`` applied at every depth."""
    result = dict(base)
    for key, value in changes.items():
        is_section = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if is_section else value
    return result


def leaves(tree: Mapping[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each value in nested dicts, with the keys that lead to it."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, (*above, str(name)))
        else:
            yield (*above, str(name)), value


def nested(values: Mapping[Key, Any]) -> Tree:
    """The inverse of ``leaves``."""
    tree: Tree = {}
    for (*sections, name), value in values.items():
        place = tree
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return tree


def section_of(key: Key, sections: Collection[str]) -> str | None:
    """The first of the dotted names in ``sections`` that is ``key`` or lies above it."""
    return next((one for one in sections if f"{'.'.join(key)}.".startswith(f"{one}.")), None)


@cache
def recipes() -> dict[str, Tree]:
    """The contents of ``conf/recipes.yaml``, each over the recipe that it extends."""
    found: dict[str, Tree] = {}
    for name, own in yaml.safe_load((conf_folder() / "recipes.yaml").read_bytes()).items():
        found[name] = merged(found.get(own.pop("extends", ""), {}), own)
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


def _callable_name(value: Any) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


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
ClassChoice = Annotated[list[StrictInt | str], Field(min_length=1)]
Globs = Annotated[list[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]
Function = Annotated[str | Callable[..., Any], PlainSerializer(_callable_name, when_used="json")]
Source = Literal["fashion", "timm", "torchvision", "huggingface", "custom", "onnx"]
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
        if defaults.get("name") == "distill" and values.get("images", AUTO) is None:
            values = {**values, "images": "online"}
        return {
            key: value
            for key, value in values.items()
            if key not in defaults
            or not (value is None or (defaults[key] is AUTO and str(value).lower() == AUTO))
        }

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
    output: Annotated[str, AnyCase] = AUTO  # the name of a kind in models/outputs/
    # The names of the classes, in the order of the outputs: a list, or a file.
    classes: Annotated[
        Annotated[list[str], Field(min_length=2)] | None, BeforeValidator(read_class_file)
    ] = None
    resize: Annotated[Literal["crop", "stretch"] | None, AnyCase] = None  # how photographs fit
    crop: Annotated[Share, Field(gt=0)] | None = None  # the central share of them that is kept
    # For an ONNX file with more inputs than the images: each one's value for one image, by name.
    inputs: dict[str, Annotated[Any, BeforeValidator(_as_list)]] | None = None


class NetworkOptions(ModelOptions):
    """Where a network comes from, unless it is passed as a module."""

    source: Literal["none", "pruned", Source] = AUTO  # custom if there is a factory
    name: str | None = None  # the architecture or checkpoint, as the source calls it
    factory: str | None = None  # for custom: file.py:function or module:function
    options: dict[str, Any] = Field(default_factory=dict)  # keywords for the source or factory
    pretrained: StrictBool = AUTO  # load the source's weights, unless the job trains the network
    weights: Location | None = None  # a checkpoint to load instead; for onnx, the file
    weights_key: str | None = None  # which set of weights in it, as a key or a prefix
    trust_pickle: StrictBool = False  # let that checkpoint run code as it loads


class StudentOptions(NetworkOptions):
    ratio: Ratio | None = None  # with student=pruned, another name for task.ratio


class Task(Options):
    """What all tasks have. A batch size always counts the images of all ranks together."""

    name: str
    stages: list[str | dict[str, Any]] = AUTO  # names in jobs/stages/, or file.py:Class
    effort: Positive = 1.0  # multiplies the work that the automatic steps and images stand for


class ViewOptions(Options):
    """How images are varied before a network sees them."""

    shift: Shift = AUTO  # images move by up to this share of their size
    flip: StrictBool = True  # mirror half of the images


class TrainingOptions(ViewOptions):
    steps: Count = AUTO  # the learning rate's schedule scales to it
    batch_size: Annotated[BatchSize, Field(ge=2)] = AUTO
    lr: Positive = AUTO  # the peak of the schedule
    weight_decay: Weight = AUTO


class StudentTraining(TrainingOptions):
    """How a student, or a pruned model, learns from the original."""

    optimizer: Annotated[Literal["muon", "adamw"], AnyCase] = "muon"  # Muon takes only matrices
    temperature: Positive = 6.0
    feature_weight: Weight = 150.0  # of matching the teacher's feature maps beside its outputs
    colour: Share = 0.3  # contrast changes by up to this share, and the tint with it
    mix: Share = 0.5  # each image is blended with up to this much of another
    backdrop: Share = AUTO  # the share of images that are cut out and set on a plain background


class RecoveryOptions(StudentTraining):
    flip: StrictBool = AUTO  # as the task's


class InversionOptions(ViewOptions):
    """How a fixed number of images is synthesised."""

    images: ImageCount = AUTO
    classes: ClassChoice | None = None  # indices or names, which take turns. By default all
    steps: Count = AUTO  # for each batch
    batch_size: BatchSize = AUTO
    micro_batch: Count | None = None  # the most images that a rank passes through the model at once


class CompressionOptions(Task):
    # The share of multiply-accumulates to prune, which for task=prune is 0.3 by default. auto looks
    # for the largest that passes, or that meets min_fidelity.
    ratio: Annotated[Ratio | Literal["auto"] | None, AnyCase] = None
    exclude: Globs = Field(default_factory=list)  # layers to keep out of pruning and quantization
    min_fidelity: Annotated[Weight, Field(le=100)] | None = None  # below it, the job exits with 3
    control: Literal["none", "noise", "pink", "real"] = "none"  # use those images instead
    data: Location | None = None  # real images for the real control
    own_images: Location | None = None  # a folder of a few unlabelled ones, to use beside the rest
    # Of the ONNX file. By default that of the model's own file, or else the oldest that serves.
    opset: Annotated[int, Field(strict=True, ge=13, le=26)] | None = None


class DistillOptions(StudentTraining, CompressionOptions):
    name: Literal["distill", "prune"] = "distill"
    # How many to make before the first step. online, or null, makes a batch every few steps.
    images: ImageCount | Literal["online"] = AUTO
    head_start: Share = 0.25  # of online batches, the share that is made before the first step
    pool_size: Count = 16384  # of online images, how many of the latest are kept
    micro_batch: Count | None = None  # in synthesis
    inherit: StrictBool = AUTO  # start from the teacher's weights, if the student is untrained
    autocast: StrictBool = True  # whether precision=auto may choose bf16

    @property
    def fixed_images(self) -> int | None:
        """How many images are made before the first step, unless they are made online."""
        return self.images if isinstance(self.images, int) else None


class QuantizeOptions(InversionOptions, CompressionOptions):
    name: Literal["quantize"] = "quantize"
    weight_bits: Literal[4, 8] = 8  # the first and the last layer always keep 8
    activation_bits: Literal[8] = 8
    target: Annotated[Literal["generic", "onnxruntime", "openvino", "tensorrt"], AnyCase] = (
        "generic"
    )
    # How hard to try, in order. Each is made only if the best result so far is short of the mark.
    attempts: Annotated[list[Literal["light", "full", "utmost"]], Field(min_length=1)] = AUTO
    recovery: RecoveryOptions = RecoveryOptions()  # the training after a cut by ratio


class InvertOptions(InversionOptions, Task):
    name: Literal["invert"] = "invert"


class CalibrateOptions(InversionOptions, Task):
    name: Literal["calibrate"] = "calibrate"
    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] = AUTO  # as the network or file takes it


class InspectOptions(Task):
    name: Literal["inspect"] = "inspect"
    data: Location | None = None  # a folder of images. By default eval.data
    batch_size: BatchSize = 64
    micro_batch: Count | None = None
    layers: list[str] | None = None  # names or globs. By default the normalisation layers
    at: Literal["input", "output"] | None = None  # by default that of the targets, or the input
    by_class: bool = False  # also save the moments of each class folder
    reference: Location | None = None  # a folder of trusted images, for a verdict on drift
    window: Count = 64  # the images in one test for drift
    false_alarms: Annotated[float, Field(ge=1e-4, lt=1)] = 0.01  # their most, as a share
    shuffle: bool = True  # false fills the windows in the order of the files' names


class NtkOptions(Task):
    name: Literal["ntk"] = "ntk"
    data: Location | None = None  # a folder of images. By default eval.data
    images: Count = 1000  # at most; of a larger folder, evenly spaced ones
    kind: Literal["trace", "diagonal", "full"] = "trace"  # which part of the kernel is saved
    classes: ClassChoice | None = None  # the logits to differentiate. By default all
    micro_batch: Count | None = None  # the most images whose Jacobian a rank holds at once


class PretrainOptions(TrainingOptions, Task):
    name: Literal["pretrain"] = "pretrain"
    data: Location = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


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


class Recipe(Options):
    """How images are made. ``recipe`` names the entry of ``conf/recipes.yaml`` that fills it."""

    recipe: Annotated[str, AfterValidator(_is_recipe)] = AUTO
    # The plan chooses tensor for the caller's images, and drawn for 8-bit quantization of a model
    # with large images, or if nothing could shape any.
    source: Literal["pixels", "generator", "plain_pixels", "folder", "tensor", "drawn"] = AUTO
    data: Location | None = None  # for folder: the run folder of a task=invert
    lr: Positive = AUTO
    terms: LossOptions = LossOptions.model_validate({})
    # The rounds of a distillation or a pruning. Each round adds one batch to the images.
    every: Count = AUTO  # the student's steps between two rounds
    steps: Count = AUTO  # in a round
    warmup_rounds: Annotated[int, Field(strict=True, ge=0)] = AUTO  # whose images are not kept
    batch_size: Annotated[BatchSize, Field(ge=2)] = AUTO
    # For generator.
    width: Count = AUTO  # its channels
    latent_lr: Weight = AUTO
    meta_lr: Weight = AUTO  # above 0, each batch starts from meta-learned weights
    # For pixels and plain_pixels: pairs of a scale and its share of the steps, and a least side.
    stages: Annotated[list[tuple[Share, Positive]], AfterValidator(_ends_at_full_size)] = AUTO
    min_size: Count = AUTO
    # For pixels.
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

    @property
    def is_optimised(self) -> bool:
        return self.source in ("pixels", "generator", "plain_pixels")


ROUNDS = ("every", "steps", "warmup_rounds", "batch_size")


class StatisticsOptions(Options):
    scope: Literal["global", "replica"] = "global"  # merge the ranks' moments, or their losses
    divergence: Literal["kl", "l2"] = "kl"  # kl is scale-free. l2 needs a weight for each model
    first_layer_weight: Weight = 1.0
    targets: Location | None = None  # saved moments, to match in place of the running statistics
    carry: Share = 0.0  # the most that earlier batches weigh in the moments


class JvpOptions(Options):
    kind: Literal["norm", "match", "none"] = AUTO  # norm for a student, none after a cut
    weight: Weight = 0.001
    every: Count = 4  # the penalty runs on every k-th step, at k times the weight


class EvalOptions(Options):
    data: Location | None = None  # real images to score on. The bundled model has its own
    every: Count = 500  # training steps between scores and image grids
    batch_size: Count = 64  # for each rank
    holdout: Annotated[int, Field(strict=True, ge=0, le=4096)] = AUTO  # images for the verdict
    metric: Function | None = None  # maps (model, eval.data) to a score. Higher is better


TASKS: dict[str, type[Task]] = {
    "distill": DistillOptions,
    "prune": DistillOptions,
    "quantize": QuantizeOptions,
    "invert": InvertOptions,
    "calibrate": CalibrateOptions,
    "inspect": InspectOptions,
    "ntk": NtkOptions,
    "pretrain": PretrainOptions,
}
Section = TypeVar("Section", bound=Options)


class Settings(Options):
    """A whole job. In a *request* only the given keys are set, and in a *plan* all that count."""

    task: Annotated[
        DistillOptions
        | QuantizeOptions
        | InvertOptions
        | CalibrateOptions
        | InspectOptions
        | NtkOptions
        | PretrainOptions,
        Field(discriminator="name"),
    ]
    model: NetworkOptions = NetworkOptions()
    student: StudentOptions = StudentOptions()
    verifier: NetworkOptions = NetworkOptions()  # judges task=invert's images
    prior: NetworkOptions = NetworkOptions()  # lends its BatchNorm statistics to synthesis
    synthesis: Recipe = Recipe()
    statistics: StatisticsOptions = StatisticsOptions()
    jvp: JvpOptions = JvpOptions()
    eval: EvalOptions = EvalOptions()
    seed: StrictInt = 0
    precision: Literal["fp64", "fp32", "bf16", "fp16"] = AUTO  # bf16 where the hardware has it
    compile: StrictBool | Literal["cuda_graphs"] = AUTO  # the teacher, in long jobs on the CPU
    controls: StrictBool = False  # repeat a compression on noise and on real images
    share_real_images: StrictBool = False  # let the report and wandb show some of your images
    log_every: Count = 50  # in steps; the first and the last step are logged too
    dry_run: StrictBool = False  # check the model, print the plan, and write nothing

    def task_as(self, kind: type[Section]) -> Section:
        """``task``, for code that serves only such tasks."""
        if not isinstance(self.task, kind):
            raise UserError(f"one of the stages does not fit task={self.task.name}")
        return self.task

    @property
    def training(self) -> StudentTraining | None:
        """How a student or a pruned model is trained, if the job has one."""
        if isinstance(self.task, QuantizeOptions):
            return self.task.recovery if self.task.ratio else None
        return self.task if isinstance(self.task, StudentTraining) else None


_CHOICE = re.compile(r"constrained-|function-|literal\[|bool$")  # pydantic's names for a union
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")


def validated(schema: type[Section], values: Any, name: Callable[[Key], str] = ".".join) -> Section:
    """Check nested dicts against ``schema``. The error has the ``name`` of each key that fails."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        faults: dict[str, str] = {}
        for fault in error.errors():
            path = [str(part) for part in fault["loc"] if not _CHOICE.match(str(part))]
            if path[:1] == ["task"]:
                del path[1:2]  # the name by which pydantic chose the task's schema
            reason = "no such key" if fault["type"] == "extra_forbidden" else fault["msg"]
            if isinstance(fault["input"], str) and _NUMBER.fullmatch(fault["input"]):
                reason += ", without quotes" * (fault["type"] in ("int_type", "float_type"))
            given = "" if fault["type"] == "missing" else f"={fault['input']}"
            faults.setdefault(name(tuple(path)) + given, reason[0].lower() + reason[1:])
        raise UserError("; ".join(map(": ".join, faults.items()))) from error
