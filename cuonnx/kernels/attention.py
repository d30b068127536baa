"""Fits the attention kernel, attention.cu, to one Call's strides and masks."""

from __future__ import annotations

from collections.abc import Mapping

from cuonnx.compiler.calls import Attention, Bias
from cuonnx.compiler.operands import Strided, strided
from cuonnx.ir import expr
from cuonnx.ir.dtypes import FLOAT32, DType
from cuonnx.ir.expr import Dim, Symbol
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.source import C_TYPES, Capacity, Geometry, Kernel, Scope, indented, literal

_THREADS = 128
_QUERY_TILE = 64
_FEW_BLOCKS = 64  # up to this many, warps share queries, which makes more blocks
_COORDINATES = ("batch", "head", "query", "key")
_HIDES = -65504.0  # the lowest half: what it is added to no longer counts in a softmax


def generate(x: Tensor, storage: Mapping[Tensor, DType]) -> Kernel:
    op = x.op
    assert isinstance(op, Attention)
    q, k, v, *masks = x.args
    batch, heads, queries, width = q.shape
    scope = Scope(storage, [x])
    scope.variables.update((name, name) for name in _COORDINATES)
    spell, kind = scope.index, C_TYPES[x.dtype]

    def rows(name: str, y: Tensor, element: str) -> str:
        view = _view(y)
        first = f"{scope.pointer(y.base)} + {spell(_address(view, 2))}"
        return f"const Rows<{element}> {name}{{{first}, {spell(view.strides[2])}, {spell(y.shape[2])}}};"

    operands = (f"{scope.pointer(y.base)}[{spell(_address(_view(y), 4))}]" for y in masks)
    adjust = [f"score *= {literal(op.scale, FLOAT32)};"]
    horizon, hidden = spell(k.shape[2]), 0.0
    for step in op.steps:
        if isinstance(step, Bias):
            adjust.append(f"score += {next(operands)};")
            continue
        seen = [next(operands)] if step.has_operand else []
        if step.diagonal is not None:
            seen.append(f"(key <= query + {spell(step.diagonal)})")
        fill = literal(step.fill, FLOAT32)
        change = f"+= {{}} ? 0.f : {fill}" if step.adds else f"= {{}} ? score : {fill}"
        adjust.append(f"score {change.format(' & '.join(seen))};")
        if not step.adds and step.fill > _HIDES:
            horizon = spell(k.shape[2])
        elif step.diagonal is not None and step.fill <= _HIDES:
            horizon, hidden = f"first_query + height + {spell(step.diagonal)}", _HIDES / 2

    padded = [-(-int(size) * x.dtype.itemsize // 128) * 128 for size in (width, v.shape[3])]
    key_tile = 64 if sum(padded) <= 512 else 32  # two buffers fit every card from sm_80 on
    shared_bytes = max(2 * key_tile * sum(padded), _QUERY_TILE * (int(v.shape[3]) + 8) * 4)
    sharers = key_tile // 16
    blocks = batch * heads * expr.ceil_divide(queries, _QUERY_TILE)
    types = f"{kind}, {width}, {v.shape[3]}, {key_tile}, {str(op.zeroes_nan).lower()}"
    arguments = f"q, k, v, out, first_query, {horizon}, {literal(hidden, FLOAT32)}, adjust"
    body = [
        f"const bool few = {spell(blocks)} <= {_FEW_BLOCKS};",
        f"const Index height = few ? {_QUERY_TILE // sharers} : {_QUERY_TILE};",
        f"const Index tiles = quotient({spell(queries - 1)} + height, height);",
        "const Index which = quotient(blockIdx.x, tiles);",
        "// The last tile comes first, because a causal mask leaves it the most work.",
        "const Index first_query = (tiles - 1 - (blockIdx.x - which * tiles)) * height;",
        f"const Index batch = quotient(which, {spell(heads)});",
        f"const Index head = which - batch * {spell(heads)};",
        f"if (batch >= {spell(batch)}) return;",
        *(rows(name, y, f"const {kind}") for name, y in zip("qkv", (q, k, v), strict=True)),
        rows("out", x.permute([0, 2, 1, 3]), kind),
        "const auto adjust = [&](float score, Index query, Index key) {",
        *indented([*adjust, "return score;"]),
        "};",
        f"if (few) attend<{types}, {sharers}>({arguments});",
        f"else attend<{types}, 1>({arguments});",
    ]

    def geometry(capacity: Capacity) -> Geometry:
        most = capacity(blocks)
        return Geometry(max(most, sharers * min(most, _FEW_BLOCKS)), _THREADS)

    code = scope.function("attention.cu", "attention", _THREADS, body, shared_bytes)
    return Kernel(code, scope.buffers, [blocks], geometry)


def _view(x: Tensor) -> Strided:
    view = strided(x)
    assert view is not None, "the compiler has laid the operands out"
    return view


def _address(view: Strided, axes: int) -> Dim:
    """Of the element at the kernel's coordinates along the first `axes`, and at 0 along the rest."""
    steps = zip(_COORDINATES[:axes], view.strides, strict=False)
    return view.offset + sum(expr.of(Symbol(name)) * stride for name, stride in steps)
