"""Reads a model's tensors, from the model itself or from the data files beside it."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx

from cuonnx.errors import Fail, InvalidGraph
from cuonnx.ir.dtypes import ON_GPU, Array


class TensorReader:
    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[str, Array] = {}  # each is mapped once, however many tensors it holds

    def __call__(self, proto: onnx.TensorProto) -> Array:
        try:
            if proto.data_location == proto.EXTERNAL:
                return self._external(proto)
            return onnx.numpy_helper.to_array(proto)
        except (ValueError, KeyError, TypeError) as error:
            raise InvalidGraph(f"tensor {proto.name!r} is damaged: {error}") from None

    def dense(self, proto: onnx.SparseTensorProto) -> Array:
        values, indices = self(proto.values), self(proto.indices)
        try:
            array = np.full(proto.dims, "" if values.dtype.hasobject else 0, values.dtype)
            (array.reshape(-1) if indices.ndim == 1 else array)[*np.atleast_2d(indices.T)] = values
        except (ValueError, IndexError) as error:
            raise InvalidGraph(f"tensor {proto.values.name!r} is damaged: {error}") from None
        return array

    def _external(self, proto: onnx.TensorProto) -> Array:
        fields = {entry.key: entry.value for entry in proto.external_data}
        location = fields["location"]
        if location not in self._files:
            self._files[location] = self._map(location)
        data = self._files[location][int(fields.get("offset", 0)) :]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
        if dtype not in ON_GPU and not dtype.name.startswith("float8"):  # It may be packed.
            raw = data[: int(fields.get("length", len(data)))].tobytes()
            inline = onnx.TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=raw)
            return onnx.numpy_helper.to_array(inline)
        size = math.prod(proto.dims) * dtype.itemsize
        if len(data) < size:
            raise Fail(f"external data file {location!r} ends before tensor {proto.name!r} does")
        return data[:size].view(dtype).reshape(proto.dims)

    def _map(self, location: str) -> Array:
        if self._model_path is None:
            raise Fail(f"a model with external data ({location!r}) must be loaded from its path")
        folder = self._model_path.parent.resolve()
        path = Path(os.path.normpath(folder / location))
        # In a Hugging Face cache the model and its data are both links into one folder of blobs.
        homes = (folder, self._model_path.resolve().parent)
        if not path.is_relative_to(folder) or not any(map(path.resolve().is_relative_to, homes)):
            raise Fail(f"external data file {location!r} lies outside the model's folder")
        try:
            return np.asarray(np.memmap(path, mode="r"))
        except (OSError, ValueError) as error:
            raise Fail(f"cannot read external data file {location!r}: {error}") from None
