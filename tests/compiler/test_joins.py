"""The pieces of a Concat of channels are written straight into their places."""

import numpy as np
import pytest

from cuonnx.compiler.placement import Placed
from tests.support import assert_close, launches, normal, open_session, parse, plans, spoil_arena

POOL = "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>"
SIZES = [(2, 8, 6, 4), (1, 8, 2, 10), (3, 8, 4, 4)]


def launched(*graph, **options):
    return launches(checked(*graph, **options))


def checked(nodes, outputs="y", kind="float", sizes=SIZES):
    """Checks a graph in which `wN` convolves N channels to 8, and gives its session."""
    dtype = {"float": "f4", "float16": "f2"}[kind]
    weights = {f"w{n}": normal((8, n, 1, 1), dtype, n, n**-0.5) for n in range(8, 80, 8)}
    weights |= {"wide": normal((16, 8, 1, 1), dtype, 1, 0.3), "ones": np.ones(8, dtype)}
    results = ", ".join(f"{kind}[] {name}" for name in outputs.split())
    text = f"g ({kind}[N,8,H,W] x) => ({results}) {{ {nodes.replace('Join', 'Concat<axis=1>')} }}"
    model = parse(text, scales=np.array([1, 1, 2, 2], "f4"), **weights)
    session, reference = open_session(model), open_session(model, "numpy")
    for shape in sizes:
        feeds = {"x": normal(shape, dtype)}
        for pair in zip(session.run(None, feeds), reference.run(None, feeds), strict=True):
            assert_close(*pair, 2e-5 if kind == "float" else 1e-2)
        spoil_arena(session)
    return session


@pytest.mark.parametrize("second", ["Join(a, b, c)", "Join(ab, c)"])
@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_dense_block_has_one_buffer(second, kind):
    nodes = f"""a = Conv(x, w8) b0 = Conv(a, w8) b = Relu(b0) ab = Join(a, b)
        c0 = Conv(ab, w16) c = Tanh(c0) abc = {second} d = Conv(abc, w24) y = Add(d, a)"""
    assert launched(nodes, kind=kind) == ["Fusion", *["TiledConv"] * 4, "Fusion"]


def test_the_halves_of_a_split_are_one_piece():
    nodes = f"""c = Conv(x, wide) s = Sigmoid(c) a, b = Split<axis=1, num_outputs=2>(s)
        p = {POOL}(b) r = Add(p, b) all = Join(a, b, r) y = Conv(all, w24)"""
    assert launched(nodes) == ["Fusion", "TiledConv", "Pool", "TiledConv", "Fusion"]


def test_one_piece_may_need_a_kernel_and_a_norm_reads_another_in_its_place():
    nodes = """skip = Conv(x, w8) n = InstanceNormalization(skip, ones, ones)
        low = Conv<strides=[2,2]>(n, w8) up = Resize(low, , scales) all = Join(up, skip)
        y = Conv(all, w16)"""
    middle = ["TiledConv", "NormFactors", "Fusion", "TiledConv", "Fusion", "TiledConv"]
    assert launched(nodes) == ["Fusion", *middle, "Fusion"]


def test_pointwise_work_that_a_convolution_reads_is_stored_once():
    nodes = """c = Conv(x, w8) n = InstanceNormalization(c, ones, ones) skip = Relu(n)
        d = Conv(skip, w8) e = InstanceNormalization(d, ones, ones) all = Join(e, skip)
        y = Conv(all, w16)"""
    (plan,) = plans(checked(nodes))
    assert sum(isinstance(x.op, Placed) for step in plan.launches for x in step.writes) == 2


def test_two_buffers_that_begin_alike_each_get_their_copy():
    nodes = f"""c = Conv(x, w8) up = Resize(c, , scales) a = Conv(up, w8) b = {POOL}(a)
        first = Join(up, a) second = Join(up, b) y = Conv(first, w16) z = Conv(second, w16)"""
    assert launched(nodes, "y z").count("TiledConv") == 4


@pytest.mark.parametrize("seed", range(12))
def test_random_joins_of_pieces_that_are_shared_repeated_and_returned(seed):
    random, widths, nodes = np.random.default_rng(seed), {"x": 8}, []

    def pick():
        return str(random.choice([name for name, width in widths.items() if width <= 24]))

    for name in (f"t{n}" for n in range(9)):
        a = pick() if random.random() < 0.5 or widths[last := [*widths][-1]] > 72 else last
        pieces = [pick() for _ in range(random.integers(2, 4))]
        node, widths[name] = [
            (f"Conv({a}, w{widths[a]})", 8),
            (f"{POOL}({a})", widths[a]),
            (f"Tanh({a})", widths[a]),
            (f"Join({', '.join(pieces)})", sum(map(widths.get, pieces))),
        ][random.choice(4, p=[0.4, 0.1, 0.1, 0.4] if nodes else [1, 0, 0, 0])]
        nodes.append(f"{name} = {node}")
    wide = [name for name, width in widths.items() if width > 8]
    nodes += [f"y{name} = Conv({name}, w{widths[name]})" for name in wide]
    outputs = [*(f"y{name}" for name in wide), *random.permutation([*widths][1:])[:2]]
    assert launched(" ".join(nodes), " ".join(outputs), sizes=SIZES[:1])
