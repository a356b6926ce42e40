"""One step of synthesis: render the images, take random views, and descend the loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepinv.execution.rng import RngKey
from deepinv.execution.state import State
from deepinv.synthesis.image_priors import Rendered
from deepinv.synthesis.image_source import ImageSource
from deepinv.synthesis.loss import Losses, SynthesisLoss
from deepinv.synthesis.schedule import Schedule, StepInfo
from deepinv.synthesis.stack import Stack
from deepinv.synthesis.views import View


@dataclass(frozen=True)
class ImageOptimizer:
    """Gradient descent on the images of one stack at a time.

    Attributes:
        rng: The root of all draws. They depend on an image's number and its step, not on its rank.
            Only a model that draws by itself is seeded for a whole shard.
        carries: Whether each group is matched together with those before it.
    """

    source: ImageSource
    view: View
    schedule: Schedule
    loss: SynthesisLoss
    rng: RngKey
    mean_group_size: float
    carries: bool = False

    def step(self, stack: Stack, labels: Tensor, info: StepInfo) -> Losses:
        """``labels`` are those of this rank's images. All ranks of the stack must call this."""
        if self.loss.is_empty:
            return {}
        rng = self.rng.at("synthesis", info.step)
        rng.at("models", stack.images.start).seed_torch(self.loss.precision.device)
        images = self.source.render(stack, info)
        views = self.view(images, rng, stack, info)

        def scale(mean_loss: Tensor) -> Tensor:
            """An image gets the same gradient, however many groups are stacked with its own."""
            return self.source.optimizer.scaled(mean_loss * (stack.total / self.mean_group_size))

        losses = self.loss.backward(Rendered(images, views, stack), labels, rng, scale)
        self.source.update(info)
        return losses

    def finish(self, labels: Tensor) -> Tensor:
        """This rank's finished images. If the statistics carry, they join the earlier ones."""
        images, statistics = self.source.result(), self.loss.statistics
        if self.carries and statistics:
            part_size = self.loss.micro_batch or max(1, len(images))
            with torch.no_grad(), statistics.recorder.remembering(statistics.classes_of(labels)):
                for start in range(0, len(images), part_size):
                    self.loss.teacher(images[start : start + part_size])
        return images

    def layer_metrics(self, stack: Stack, rank: int) -> dict[str, Tensor]:
        """Each layer's gap at the latest step, and the statistics loss of this rank by itself."""
        if self.loss.statistics is None:
            return {}
        recorder = self.loss.statistics.recorder
        gaps = recorder.layer_losses()
        metrics = {f"gap/{layer}": gap for layer, gap in gaps.items()}
        if stack.ranks.size == 1:
            metrics[f"replica/{rank}/statistics"] = torch.stack(list(gaps.values())).sum()
        else:
            for loss in recorder.replica_losses().values():  # none on a rank without images
                metrics[f"replica/{rank}/statistics"] = loss.detach()
        return metrics

    def state_dict(self) -> State:
        """What lasts from one stack to the next."""
        statistics = self.loss.statistics
        history = statistics.recorder.state_dict() if self.carries and statistics else {}
        return {"source": self.source.state_dict(), "history": history}

    def load_state_dict(self, state: State) -> None:
        self.source.load_state_dict(state["source"])
        if self.loss.statistics:
            self.loss.statistics.recorder.load_state_dict(state["history"])

    def close(self) -> None:
        if self.loss.statistics:
            self.loss.statistics.recorder.close()
