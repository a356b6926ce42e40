"""Inert stand-ins for the versions, dates, scores and settings that people save beside weights.

PyTorch's safe loader builds them in place of the classes that a checkpoint names. So none of those
classes runs, and the library that defines one need not be installed.
"""

from collections import OrderedDict
from typing import Any

_PATHS = "PosixPath WindowsPath PurePosixPath PureWindowsPath"
_VALUES = {
    "argparse": "Namespace",
    "builtins": "bool bytes dict float frozenset int list object range slice str tuple",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "scalar _reconstruct",
    "numpy.core.multiarray": "scalar _reconstruct",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode PathNode StringNode",
    "packaging._structures": "InfinityType NegativeInfinityType",
    "packaging.version": "Version _Version",
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,
    "time": "struct_time",
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
    "typing": "Any",
    "uuid": "UUID",
}
_DICTS = {
    "addict.addict": "Dict",
    "collections": "defaultdict",
    "easydict": "EasyDict",
    "lightning.fabric.utilities.data": "AttributeDict",
    "lightning.pytorch.utilities.parsing": "AttributeDict",
    "lightning_fabric.utilities.data": "AttributeDict",
    "munch": "Munch",
    "pytorch_lightning.utilities.parsing": "AttributeDict",
    "yacs.config": "CfgNode",
}
_LISTS = {"collections": "deque"}


class _Value:
    """Takes any arguments and any state, and keeps none."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _Dict:
    """Makes a plain dict, which the loader then fills. It may hold weights."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class _List:
    """Makes a plain list, which the loader then fills."""

    def __new__(cls, *_: Any) -> Any:
        return []


def stand_ins() -> list[Any]:
    """Each stand-in with the name that it answers to, as ``safe_globals`` takes them."""
    return [
        (stand_in, f"{module}.{name}")
        for stand_in, table in ((_Value, _VALUES), (_Dict, _DICTS), (_List, _LISTS))
        for module, names in table.items()
        for name in names.split()
    ]
