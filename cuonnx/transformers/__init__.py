"""The part of `onnxruntime.transformers` that programs need to run a model."""
