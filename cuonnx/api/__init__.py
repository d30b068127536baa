"""The surface that programs written for onnxruntime expect."""
