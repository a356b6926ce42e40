"""``task=compare``: the verdict on a model that another tool made from the original."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import PlainSerializer, StrictBool

from deepinv.errors import UserError, setting
from deepinv.jobs.judged_task import JudgedTask
from deepinv.jobs.settings import Settings
from deepinv.options import AUTO, AnyCase, Location

if TYPE_CHECKING:
    from deepinv.jobs.networks import Networks
    from deepinv.jobs.probes import Probes


def name_of_candidate(candidate: Any) -> str:
    if isinstance(candidate, Path):
        return str(candidate)
    return getattr(candidate, "__name__", type(candidate).__name__)


FileOrFunction = Annotated[
    Location | Callable[..., Any], PlainSerializer(name_of_candidate, when_used="json")
]


class Compare(JudgedTask):
    """Judges a candidate as the compressions judge their own results."""

    # An .onnx, .pt2, .tflite or OpenVINO .xml file, or file.py:function. In Python, any callable.
    candidate: FileOrFunction | None = None
    # The images that it takes: those of the original's network, or as deepinv's own files do.
    feed: Annotated[Literal["as_original", "rgb_0_to_1"], AnyCase] = AUTO
    # Which job's rules judge it. auto is distillation if it has far fewer or more weights.
    made_by: Annotated[Literal["quantization", "pruning", "distillation"], AnyCase] = AUTO
    trust_candidate: StrictBool = False  # let a .pt2 file run code as it loads

    shared_keys = ("eval", "hardware")
    original_name = "float"

    def checked(self, request: Settings) -> Settings:
        if self.candidate is None:
            raise UserError(
                f"task=compare needs the file or function to judge as {setting('candidate')}"
            )
        return request

    def load_networks(self, outline: Settings, networks: "Networks") -> None:
        networks.load_model_to_export(may_be_random=False)
        networks.check_repeatable("model")

    def planned(self, outline: Settings, probes: "Probes") -> Settings:
        from deepinv.jobs import candidate_plan  # it loads PyTorch

        candidate = candidate_plan.candidate_of(self, probes)
        choices: dict[str, str] = {"feed": candidate.feeding}
        if self.made_by == AUTO:
            choices["made_by"] = candidate_plan.likely_method(self, candidate, probes)
        return self.with_holdout(outline.with_defaults(task=choices), probes)

    def stage_names(self) -> list[str]:
        return ["load_candidate", "judge"]

    def is_new_student(self) -> bool:
        return self.made_by == "distillation"

    def is_trained(self) -> bool:
        return self.made_by != "quantization"

    def is_pruned(self) -> bool:
        return self.made_by == "pruning"

    def remedies(self) -> list[str]:
        if self.made_by != "quantization":
            return ["a larger candidate", "more training"]
        return [
            "other settings of your quantizer, such as float for the layers that add most error",
            "deepinv's own, as task=quantize",
        ]
