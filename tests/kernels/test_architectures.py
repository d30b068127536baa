"""Every kernel family compiles for every GPU, and fits in that GPU's shared memory."""

import re
import struct
from unittest import mock

import numpy as np
import onnx
import pytest

from cuonnx.compiler.target import Target
from cuonnx.cuda import nvrtc
from cuonnx.ir.dtypes import FLOAT8
from cuonnx.runtime.dispatch.states import States
from cuonnx.runtime.memory import batched_copy
from cuonnx.runtime.stages.launches import Launches
from tests.double import CpuBackend, Matmul
from tests.support import backend_of, normal, open_session

HEADER = '<ir_version: 10, opset_import: ["" : 24, "ai.onnx.ml" : 3, "com.microsoft" : 1]>'
ONLY_HOPPER = {"gemm/splitk_sm90.cu", "gemm/pingpong_sm90.cu", "attention/flash_sm90.cu"}
TREE = """TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2],
    nodes_featureids=[0,0,0], nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_values=[0.0,0.0,0.0],
    nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0], target_treeids=[0,0],
    target_nodeids=[1,2], target_ids=[0,0], target_weights=[1.0,2.0]>"""
SVM = """SVMClassifier<classlabels_ints=[0,1,2], vectors_per_class=[1,1,1], kernel_type="LINEAR",
    support_vectors=[1.0,2.0,3.0], coefficients=[1.0,1.0,1.0,1.0,1.0,1.0], rho=[0.0,0.0,0.0],
    prob_a=[1.0,1.0,1.0], prob_b=[0.0,0.0,0.0]>"""
LINEAR = 'LinearAttention<q_num_heads=1, kv_num_heads=1, update_rule="linear">'
NBITS = "MatMulNBits<K=64, N=8, block_size=32>"


def halves(*shape):
    return np.ones(shape, np.float16)


# Nodes, their feeds and their weights. The sizes are those that need the most shared memory.
WORK = [
    ("y = Attention(x, k, k)", {"x": halves(1, 1, 99, 128), "k": halves(1, 1, 9, 128)}, {}),
    ("y = Attention(x, k, k)", {"x": halves(1, 1, 99, 256), "k": halves(1, 1, 9, 256)}, {}),
    ("y = Attention(x, k, k)", {"x": halves(1, 1, 2, 128), "k": halves(1, 1, 9, 128)}, {}),
    ("y = Attention(x, x, x)", {"x": halves(1, 1, 500, 64)}, {}),
    ("y = Attention(x, x, x)", {"x": normal((1, 1, 2, 128))}, {}),
    ("c = Conv(x, w) y = Relu(c)", {"x": halves(8, 64, 56, 56)}, {"w": halves(256, 64, 3, 3)}),
    ("y = Conv(x, w)", {"x": np.ones((1, 8, 9), "f8")}, {"w": np.ones((128, 8, 3), "f8")}),
    ("y = Conv<group=8>(x, w)", {"x": halves(1, 8, 9)}, {"w": halves(8, 1, 3)}),
    ("m = MatMul(x, w) y = Tanh(m)", {"x": halves(200, 512)}, {"w": halves(512, 512)}),
    ("y = MatMul(x, x)", {"x": np.ones((8, 8), "f8")}, {}),
    ("y = MatMulInteger(x, x)", {"x": np.ones((16, 16), "i1")}, {}),
    (
        f"y = com.microsoft.{NBITS}(x, w, s)",
        {"x": halves(1, 64)},
        {"w": np.ones((8, 2, 16), "u1"), "s": halves(16)},
    ),
    (
        f"y = com.microsoft.{NBITS.replace('K=64, N=8', 'K=2048, N=16')}(x, w, s)",
        {"x": halves(20, 2048)},
        {"w": np.ones((16, 64, 16), "u1"), "s": halves(1024)},
    ),
    (
        "y = LSTM<hidden_size=256>(x, w, r)",
        {"x": normal((2, 1, 8))},
        {"w": normal((1, 1024, 8)), "r": normal((1, 1024, 256))},
    ),
    (
        "c = Conv(x, w) y = InstanceNormalization(c, s, s)",
        {"x": halves(2, 8, 9)},
        {"w": halves(512, 8, 1), "s": halves(512)},
    ),
    (
        "y = ConvInteger<pads=[1,1,1,1]>(x, w)",
        {"x": np.ones((8, 64, 32, 32), "u1")},
        {"w": np.ones((128, 64, 3, 3), "i1")},
    ),
    (
        "n = RMSNormalization(x, g) "
        f"y = com.microsoft.{NBITS.replace('K=64, N=8', 'K=8192, N=16')}(n, w, s)",
        {"x": halves(1, 8192)},
        {"g": halves(8192), "w": np.ones((16, 256, 16), "u1"), "s": halves(4096)},
    ),
    (
        "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s) b = DequantizeLinear(w, s) "
        "y = MatMul(a, b)",
        {"x": halves(4096, 1024)},
        {"s": halves(), "z": np.zeros((), FLOAT8), "w": np.ones((1024, 512), FLOAT8)},
    ),
    ("y = Softmax(x)", {"x": normal((2, 40_000))}, {}),
    ("t = Transpose(x) y = Neg(t)", {"x": np.ones((256, 256), "f8")}, {}),
    (
        's = ScatterElements<reduction="add">(x, i, x) c = CumSum(s, zero) y, at = TopK(c, k)',
        {"x": np.ones(3), "i": np.zeros(3, "i8")},
        {"zero": np.int64(0), "k": np.array([2])},
    ),
    (
        "y = NonMaxSuppression(x, s, k)",
        {"x": normal((1, 9, 4)), "s": normal((1, 1, 9))},
        {"k": np.array([2])},
    ),
    (
        "y = RoiAlign(x, r, b)",
        {"x": normal((1, 8, 3, 3)), "r": normal((1, 4)), "b": np.array([0])},
        {},
    ),
    (f"y = ai.onnx.ml.{TREE}(x)", {"x": normal((2, 1))}, {}),
    (f"label, y = ai.onnx.ml.{SVM}(x)", {"x": normal((2, 1))}, {}),
    (
        f"y, state = com.microsoft.{LINEAR}(x, x, x)",
        {"x": normal((1, 2, 128))},
        {},
    ),
    ("y = TensorScatter(past, x)", {"past": halves(1, 1, 4, 16), "x": halves(1, 1, 1, 16)}, {}),
]


def model(nodes, feeds, weights):
    """Its first dimensions are symbolic, as most models' are."""
    graph = onnx.parser.parse_model(f"{HEADER} g () => (y) {{ {nodes} }}")
    for name, x in feeds.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        declared = onnx.helper.make_tensor_value_info(name, element, [None, *x.shape[1:]])
        graph.graph.input.append(declared)
    graph.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return graph


def every_candidate(target):
    """Lists the code of all candidates for all the work, without running any."""
    codes = {batched_copy.CODE}
    idle = {"bind": lambda *_: lambda stream: None, "convolution": lambda *_: None}
    with (
        mock.patch.multiple(
            CpuBackend, load=lambda _, new, index64: [*map(codes.add, new)], **idle
        ),
        mock.patch.object(Matmul, "names", return_value=[]),
        mock.patch.object(Launches, "_race", return_value=()),
    ):
        for nodes, feeds, weights in WORK:
            session = open_session(model(nodes, feeds, weights), double=True)
            backend_of(session).target = target
            on_gpu = {name: CpuBackend.xp.asarray(x) for name, x in feeds.items()}
            states = States({name: on_gpu[name] for name in feeds.keys() & {"past"}}, {})
            session._session_state.run(None, on_gpu, None, warm_up=True, states=states)
    return sorted(codes)


def static_shared_bytes(cubin):
    """Reads the size of the kernel's section `.nv.shared`, the only NOBITS one that is linked."""
    (table,), (each, count) = (
        struct.unpack_from("Q", cubin, 40),
        struct.unpack_from("HH", cubin, 58),
    )
    headers = [struct.unpack_from("IIQQQQ", cubin, table + n * each) for n in range(count)]
    sizes = (size for _, kind, flags, *_, size in headers if kind == 8 and flags & 0x40)
    return max(sizes, default=0)


@pytest.mark.skipif(not onnx.defs.has("TensorScatter"), reason="needs opset 24")
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_every_family_compiles_and_fits(architecture):
    target = Target.of(architecture, 132, tf32=True)
    codes = every_candidate(target)
    used = {header for code in codes for header in re.findall(r'"(\w+/\w+\.cu)"', code.text)}
    left_out = ONLY_HOPPER if architecture != 90 else set()
    assert used == {name for name in nvrtc.headers() if name.endswith(".cu")} - left_out
    cubins = nvrtc.compile_all([code.source(index64=False) for code in codes], target)
    for code, cubin in zip(codes, cubins, strict=True):
        static = static_shared_bytes(cubin) if cubin.startswith(b"\x7fELF") else 0
        dynamic = max(nvrtc.shared_bytes(cubin), code.shared_bytes)
        assert static + dynamic <= target.max_shared_bytes, code.name


def test_static_shared_memory_is_read_rightly():
    source = (
        'extern "C" __global__ void k(int* x) { __shared__ int s[5000]; s[*x] = 1; *x = s[x[1]]; }'
    )
    assert static_shared_bytes(*nvrtc.compile_all([source], Target.of(80))) == 20_000


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    codes = [code for code in every_candidate(Target.of(990)) if code.name == "attention"]
    sources = [code.source(index64=False) for code in codes]
    for ptx, cubin in zip(
        *(nvrtc.compile_all(sources, Target.of(n)) for n in (990, 90)), strict=True
    ):
        assert b".entry attention(" in ptx
        assert ptx.endswith(b"\0")
        assert nvrtc.shared_bytes(ptx) == nvrtc.shared_bytes(cubin) > 0
    assert sources
