"""Compares cuonnx with its peers: `python -m bench`. See docs/performance.md."""
