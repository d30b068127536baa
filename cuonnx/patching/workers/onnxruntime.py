"""What `import onnxruntime` finds in a worker process, which is handed its parent's `sys.path`."""

import os

from cuonnx import patching

patching.patch_onnxruntime(force_gpu=os.environ.get(patching.FORCE_GPU) == "1")
