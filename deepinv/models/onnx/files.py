"""Read a user's ONNX file, with the weights that lie beside it."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from deepinv.errors import UserError

_MAX_BYTES = onnx.checker.MAXIMUM_PROTOBUF


def _tensors(part: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor in a part of a model, at any depth."""
    if isinstance(part, onnx.TensorProto):
        yield part
        return
    for field, value in part.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _tensors(child)


def _data_file(folder: Path, location: str) -> Path:
    """A model may name only files in its own folder.

    Those may be links to any place, as they are in Hugging Face's cache.
    """
    if Path(location).is_absolute() or os.pardir in Path(location).parts:
        raise UserError(f"it names {location} for its weights, which is outside its folder")
    if not (folder / location).is_file():
        raise UserError(f"its weights belong in {location} beside it, and that file is missing")
    return folder / location


def _check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise UserError(
            f"it takes {size / 1e9:.1f} GB with its weights, and deepinv takes ONNX models of up "
            "to 2 GB, which is the most that one ONNX file can hold"
        )


def read_model(path: Path) -> onnx.ModelProto:
    """The model at ``path``, with any external data inside it."""
    _check_size(path.stat().st_size)
    model = onnx.load(path, load_external_data=False)
    tensors = [tensor for tensor in _tensors(model) if uses_external_data(tensor)]
    places = [ExternalDataInfo(tensor) for tensor in tensors]
    # A link to the model alone has its weights beside the file that it points to.
    is_beside = all((path.parent / place.location).exists() for place in places)
    folder = path.parent if is_beside else path.resolve().parent
    files = [_data_file(folder, place.location) for place in places]
    lengths = [
        place.length or file.stat().st_size - (place.offset or 0)
        for place, file in zip(places, files, strict=True)
    ]
    _check_size(path.stat().st_size + sum(lengths))
    for tensor, place, file, length in zip(tensors, places, files, lengths, strict=True):
        with file.open("rb") as stream:
            stream.seek(place.offset or 0)
            tensor.raw_data = data = stream.read(length)
        if len(data) != length:
            raise UserError(f"{place.location}, which holds its weights, is cut short")
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model
