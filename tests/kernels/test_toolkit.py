"""Which of two installed versions of CUDA a new process uses. Its libraries are stubs."""

import json
import os
import subprocess
import sys

import pytest

# This NVRTC compiles any source to its own major version.
LIBRARY = """
#include <cstddef>
extern "C" {
int cuDriverGetVersion(int* version) { *version = CUDA * 1000; return 0; }
int nvrtcVersion(int* major, int* minor) { *major = CUDA; *minor = 0; return 0; }
int nvrtcGetNumSupportedArchs(int* count) { *count = 1; return 0; }
int nvrtcGetSupportedArchs(int* found) { *found = 90; return 0; }
int nvrtcCreateProgram() { return 0; }
int nvrtcCompileProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcGetCUBINSize(void*, size_t* size) { *size = 1; return 0; }
int nvrtcGetCUBIN(void*, char* cubin) { *cubin = CUDA; return 0; }
const char* nvrtcGetErrorString() { return ""; }
}
"""
FOLDERS = {"nvrtc": "cuda_nvrtc", "cublasLt": "cublas", "cublas": "cublas"}  # in CUDA 12's wheels
COMPILE = """
import os
from cuonnx.compiler.target import Target
from cuonnx.cuda import nvrtc, nvrtc_worker

os.cpu_count, own, compile_ = lambda: 4, [], nvrtc_worker._compile
nvrtc_worker._compile = lambda *args: own.append(args) or compile_(*args)
cubins = nvrtc.compile_all([f"// {n}" for n in range(20)], Target.of(90))
assert len(own) == 7, "two more processes should have compiled the others"
print(sorted({cubin[0] for cubin in cubins}))
"""


@pytest.fixture
def machine(tmp_path):
    """Runs a script where there are the wheels of both CUDAs, and gives what it prints."""

    def build(path, cuda):
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-shared", "-fPIC", f"-DCUDA={cuda}", f"-Wl,-soname,{path.name}"]
        command = ["g++", *flags, "-o", path, "-x", "c++", "-"]
        subprocess.run(command, input=LIBRARY, text=True, check=True)

    def run(script, *, cupy, driver):
        for name, folder in FOLDERS.items():
            build(tmp_path / f"nvidia/{folder}/lib/lib{name}.so.12", 12)
            build(tmp_path / f"nvidia/cu13/lib/lib{name}.so.13", 13)
        build(tmp_path / "libcuda.so.1", driver)
        # The script sees only this CuPy, whichever the environment has.
        prelude = f"""
import importlib.metadata, site, sys
sys.path.insert(0, {str(tmp_path)!r})
site.getsitepackages = lambda: sys.path[:1]
importlib.metadata.distributions = lambda name="": [name] * (name == "cupy-cuda{cupy}x")
sys.modules["cupy"] = None
"""
        variables = {"LD_LIBRARY_PATH": str(tmp_path), "CUONNX_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-c", prelude + script]
        return json.loads(subprocess.check_output(command, env=os.environ | variables))

    return run


@pytest.mark.parametrize(
    ("cupy", "driver", "expected"), [(12, 12, 12), (12, 13, 12), (13, 13, 13), (None, 12, 12)]
)
def test_every_process_compiles_with_the_nvrtc_that_matches(machine, cupy, driver, expected):
    assert machine(COMPILE, cupy=cupy, driver=driver) == [expected]


def test_a_newer_nvrtc_that_another_package_has_loaded_is_not_used(machine):
    earlier = "import cuda.pathfinder; cuda.pathfinder.load_nvidia_dynamic_lib('nvrtc')"
    assert machine(earlier + COMPILE, cupy=12, driver=12) == [12]


def test_cupy_and_nvmath_get_the_libraries_that_match(machine):
    script = f"""
import cuonnx, json
from cuda.pathfinder import load_nvidia_dynamic_lib as load

cuonnx.get_device()
print(json.dumps([load(name).abs_path.rpartition("/")[2] for name in {[*FOLDERS]}]))
"""
    assert machine(script, cupy=12, driver=13) == [f"lib{name}.so.12" for name in FOLDERS]
