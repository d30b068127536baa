"""Small transformers as torch's exporters write them, without weights; see export.py."""

from pathlib import Path

import numpy as np
import onnx

from bench.models import text_feeds

HERE = Path(__file__).parent
NAMES = sorted(path.stem for path in HERE.glob("*.onnx"))
VOCABULARY = 100
LAYERS = 2


def transformer(name):
    model, random = onnx.load(HERE / f"{name}.onnx"), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if not tensor.raw_data and len(tensor.dims) == 2:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.raw_data = random.normal(0, 0.1, tensor.dims).astype(dtype).tobytes()
    return model


def transformer_feeds(batch, length):
    return text_feeds(batch, length, seed=length, vocabulary=VOCABULARY)
