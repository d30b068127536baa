"""Symbolic sizes, lazy tensors, the primitives they are made of, and their evaluator."""
