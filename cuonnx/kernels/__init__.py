"""CUDA source for the launches of a Plan, its compilation, and the calls to cuBLASLt."""
