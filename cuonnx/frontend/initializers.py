"""Reads a model's tensors, from the model itself or from the data files beside it."""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from cuonnx.errors import Fail, InvalidGraph
from cuonnx.frontend.model import text
from cuonnx.ir.dtypes import INTEGERS, ON_GPU, Array
from cuonnx.ir.tensor import MOST_ELEMENTS


class TensorReader:
    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[str, Array] = {}  # each is mapped once, however many tensors it holds

    def __call__(self, proto: onnx.TensorProto) -> Array:
        try:
            _check_shape(proto.dims[:])
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(proto)
            return onnx.numpy_helper.to_array(proto)
        except (ValueError, KeyError, TypeError) as error:
            raise InvalidGraph(f"tensor {proto.name!r} is damaged: {error}") from None

    def dense(self, proto: onnx.SparseTensorProto) -> Array:
        values, indices = self(proto.values), self(proto.indices)
        try:
            _check_shape(proto.dims)
            if indices.shape not in ((values.size,), (values.size, len(proto.dims))):
                raise ValueError("it needs one position for each value")
            if indices.dtype not in INTEGERS or (indices < 0).any():
                raise ValueError("its positions must be whole numbers from 0 on")
            array = np.zeros(proto.dims, values.dtype)  # Pages of zeros take no memory yet.
            if values.dtype.hasobject:
                array[...] = ""
            (array.reshape(-1) if indices.ndim == 1 else array)[*np.atleast_2d(indices.T)] = values
        except (ValueError, IndexError) as error:
            raise InvalidGraph(f"tensor {proto.values.name!r} is damaged: {error}") from None
        return array

    def _external(self, proto: onnx.TensorProto) -> Array:
        fields = {entry.key: text(entry.value) for entry in proto.external_data}
        location, offset = fields["location"], int(fields.get("offset", 0))
        if location not in self._files:
            self._files[location] = self._map(location)
        data = self._files[location][offset:]
        length = int(fields.get("length", 0)) or len(data)  # onnxruntime takes 0 for "not given".
        if offset < 0 or length < 0:
            raise ValueError("its offset or length is negative")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
        size = math.prod(proto.dims) * dtype.itemsize
        if dtype not in ON_GPU and not dtype.name.startswith("float8"):  # It may be packed.
            raw = data[: min(length, size)].tobytes()
            inline = onnx.TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=raw)
            return onnx.numpy_helper.to_array(inline)
        if len(data) < size:
            raise Fail(f"external data file {location!r} ends before tensor {proto.name!r} does")
        if length < size:
            raise ValueError(f"its shape takes {size} bytes, but its length is {length}")
        return data[:size].view(dtype).reshape(proto.dims)

    def _map(self, location: str) -> Array:
        if self._model_path is None:
            raise Fail(f"a model with external data ({location!r}) must be loaded from its path")
        folder = self._model_path.parent.resolve()
        path = Path(os.path.normpath(folder / location))
        try:
            real = Path(os.path.realpath(path))
            homes = _homes(self._model_path)
            if not path.is_relative_to(folder) or not any(map(real.is_relative_to, homes)):
                raise Fail(f"external data file {location!r} lies outside the model's folder")
            if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for a writer.
                raise ValueError("it is not an ordinary file")
            return np.asarray(np.memmap(real, mode="r"))
        except (OSError, ValueError) as error:
            raise Fail(f"cannot read external data file {location!r}: {error}") from None


def _homes(model: Path) -> list[Path]:
    """Where a link in the model's folder may lead.

    A Hugging Face snapshot holds only links, to its repository's blobs or those of the whole cache.
    """
    folder = model.parent.resolve()
    repositories = [up.parent for up in folder.parents if up.match("*--*/snapshots")]
    stores = [home / "blobs" for own in repositories for home in (own, own.parent)]
    return [folder, model.resolve().parent, *stores]


def _check_shape(dims: Sequence[int]) -> None:
    if min(dims, default=0) < 0 or math.prod(dims) > MOST_ELEMENTS:
        raise ValueError(f"no tensor has the shape {list(dims)}")
