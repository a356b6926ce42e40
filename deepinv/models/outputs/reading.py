"""A network's outputs: read as logits for a job, and given back as the original returned them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from deepinv.errors import UserError
from deepinv.models.outputs.channels import Channels
from deepinv.models.outputs.classification import Classification
from deepinv.models.outputs.head import Head, centred, class_axis, last_activation
from deepinv.models.outputs.kind import OutputKind
from deepinv.models.outputs.structure import named_tensors, plain_tree, with_tensors
from deepinv.modules.outputs import Output
from deepinv.torch_internals import pytree

AllOutputs = tuple[Output, dict[str, Tensor]]  # the main one, and the others by name


def _names_in(tree: Any) -> list[str]:
    return [name for name in pytree.tree_leaves(tree) if name is not None]


@dataclass(frozen=True)
class Outputs:
    """What the original model returns. By default that is one tensor of logits.

    ``form`` is its output with the tensors emptied, and ``heads`` describes those, in order.
    ``main`` is the part that ``kind`` reads, with names in place of tensors. A student has its
    teacher's, and as ``sources`` the heads of its own network that answer for them.
    """

    kind: OutputKind = field(default_factory=Classification)
    form: Any = field(default_factory=lambda: torch.empty(0))
    heads: Mapping[str, Head] = field(default_factory=lambda: {"": Head("")})
    main: Any = ""
    sources: Mapping[str, Head] | None = None

    @classmethod
    def of(cls, kind: type[OutputKind], output: Any, of_all: Any, images: Tensor) -> "Outputs":
        """From a network's ``output`` for two ``images``, with its graph, and that for all."""
        tensors, again, heads = named_tensors(output), named_tensors(of_all), {}
        names = {id(x): name for name, x in tensors.items()}
        main = pytree.tree_map_only(Tensor, lambda x: names.get(id(x)), kind.select(output))
        for name, x in tensors.items():
            heads[name] = head = Head(name, tuple(x.shape))
            shape = (len(images), *x.shape[1:])
            is_fixed = tensors.keys() == again.keys() and again[name].shape == shape
            if is_fixed and x.shape[:1] == (2,) and x.is_floating_point() and x.numel():
                may_be_logits = kind.takes_logits or name not in _names_in(main)
                ends_in = last_activation(x) if may_be_logits else None
                # A model may vary little on these few images, so its scales get a high floor.
                is_usable = name in _names_in(main) or x.isfinite().all()
                channels = Channels.of(again[name], least=0.1) if is_usable else None
                heads[name] = replace(head, ends_in=ends_in, axis=class_axis(x), channels=channels)
        described = enumerate(heads[name].channels for name in _names_in(main))
        counted = {index: channels for index, channels in described if channels is not None}
        if not counted:
            raise UserError(
                "none of its outputs is a float tensor with a row for each image. To quantize a "
                "module that returns labels, bytes, boxes after non-maximum suppression or a batch "
                "on another axis, export it to ONNX and give that file"
            )
        form = with_tensors(output, {name: torch.empty(0) for name in tensors})
        reader = kind(counted)
        reader.adapt(kind.select(of_all), images)
        return cls(reader, form, heads, main)

    def source(self, name: str) -> Head:
        return (self.sources or self.heads)[name]

    @property
    def others(self) -> list[str]:
        """The outputs beside the main one that a loss can hold to the original's."""
        main = _names_in(self.main)
        return [name for name, head in self.heads.items() if head.channels and name not in main]

    def imitating(self, teacher: "Outputs") -> "Outputs":
        """These as a student's. Each of the teacher's gets the one of its name, or of its shape."""
        given, wanted = _names_in(self.main), _names_in(teacher.main)
        pairs = dict(zip(wanted, wanted if set(given) == set(wanted) else given, strict=False))

        def fits(name: str, source: str) -> bool:
            return teacher.heads[name].fits(self.heads[source])

        if len(given) != len(wanted) or not all(fits(*pair) for pair in pairs.items()):
            raise UserError(
                f"student has outputs of shapes {[self.heads[name].shape for name in given]}, but "
                f"the teacher {[teacher.heads[name].shape for name in wanted]}"
            )
        namesakes = [(name, name) for name in teacher.heads if name in self.heads]
        for name, source in [*namesakes, *product(teacher.heads, self.heads)]:
            if name not in pairs and source not in pairs.values() and fits(name, source):
                pairs[name] = source
        heads = {name: head for name, head in teacher.heads.items() if name in pairs}
        return replace(teacher, heads=heads, sources={k: self.source(pairs[k]) for k in heads})

    def _logits(self, tensors: Mapping[str, Tensor], name: str) -> Tensor:
        source = self.source(name)
        return self.heads[name].reshaped(source.to_logits(tensors[source.name]))

    def read(self, output: Any) -> Output:
        """The main part of the network's own ``output``, with any last activation undone."""
        tensors = named_tensors(output)
        main = pytree.tree_map_only(str, lambda name: self._logits(tensors, name), self.main)
        return self.kind.shaped(main)

    def read_all(self, output: Any) -> AllOutputs:
        tensors = named_tensors(output)
        return self.read(output), {name: self._logits(tensors, name) for name in self.others}

    def compared(self, output: Any) -> dict[str, Tensor]:
        """The tensors for the channel error: as the original returns them, but for a softmax.

        That would hide every class except the likeliest, so it is undone.
        """
        tensors, found = named_tensors(self.as_original(output)), {}
        for name, head in self.heads.items():
            if head.channels is not None or name == self.main:
                found[name] = x = head.reshaped(tensors[name])
                if head.ends_in in ("softmax", "log_softmax"):
                    found[name] = centred(head.to_logits(x), head.axis)
        return found

    def loss(self, student: AllOutputs, teacher: AllOutputs, temperature: float) -> Tensor:
        """Each image's distillation loss, over all outputs."""
        main = self.heads[_names_in(self.main)[0]]
        # A softmax loss is blind to a shift of all logits, which a sigmoid is not.
        compare = main.loss if main.ends_in == "sigmoid" else self.kind.distillation_loss
        total = compare(student[0], teacher[0], temperature)
        # Through an activation, the divergence alone settles the values that come out.
        if self.kind.also and not (main.ends_in or self.source(main.name).ends_in):
            total = total + self.kind.also.distillation_loss(student[0], teacher[0], temperature)
        for name, x in student[1].items():
            head = self.heads[name] if self.heads[name].ends_in else self.source(name)
            head = replace(head, channels=self.heads[name].channels)
            total = total + head.loss(x, teacher[1][name], temperature)
        return total

    def as_original(self, output: Any) -> Any:
        """The network's own ``output``, or a student's as its teacher would have returned it."""
        if self.sources is None:
            return output
        tensors, shown = named_tensors(output), {}
        for name, head in self.heads.items():
            source = self.sources[name]
            if (source.shape, source.ends_in) == (head.shape, head.ends_in):
                shown[name] = tensors[source.name]
            else:
                shown[name] = head.from_logits(self._logits(tensors, name))
        return with_tensors(self.form, shown)

    def as_plain(self, output: Any) -> Output:
        """The same in containers that need no class of the user's."""
        return plain_tree(self.as_original(output))

    def as_tuple(self, output: Any) -> tuple[Tensor, ...]:
        """The same as an ONNX graph gives it."""
        tensors = named_tensors(self.as_original(output))
        return tuple(head.reshaped(tensors[name]) for name, head in self.heads.items())
