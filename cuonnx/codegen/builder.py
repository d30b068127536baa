"""Writes CUDA source: types, literals, index expressions and the head of a kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cuonnx.cuda.launch import Code
from cuonnx.ir.dtypes import BFLOAT16, FLOAT32, FLOATS, DType, computed
from cuonnx.ir.scalar.table import REDUCTIONS, SCALARS
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.expr import Atom, Dim, Symbol
from cuonnx.ir.tensor import Tensor

C_TYPES: dict[DType, str] = {BFLOAT16: "BFloat16"} | {
    np.dtype(code): name
    for code, name in {
        "?": "bool",
        "f2": "Half",
        "f4": "float",
        "f8": "double",
        "i1": "signed char",
        "i2": "short",
        "i4": "int",
        "i8": "Int64",
        "u1": "unsigned char",
        "u2": "unsigned short",
        "u4": "unsigned",
        "u8": "UInt64",
    }.items()
}

WAIT = "pdl_wait();"


def literal(value: float, dtype: DType) -> str:
    dtype = computed(dtype)
    if dtype not in FLOATS:
        digits = f"{int(value)}" if abs(value) < 2**31 else f"{int(value) % 2**64}ull"
        return f"(({C_TYPES[dtype]}){digits})"
    if not math.isfinite(value):
        name = "NOT_A_NUMBER" if math.isnan(value) else "INFINITE" if value > 0 else "-INFINITE"
        return f"{C_TYPES[dtype]}({name})"
    text = f"{np.float32(value)!s}f" if dtype == FLOAT32 else repr(float(value))
    return f"({text})" if text.startswith("-") else text


def identity(function: str, dtype: DType) -> str:
    """Renders the identity element of one of the REDUCTIONS."""
    return literal(REDUCTIONS[function].identity(dtype), dtype)


def combiner(function: str, dtype: DType) -> str:
    """Renders one of the REDUCTIONS as a C++ lambda of two values."""
    kind = C_TYPES[computed(dtype)]
    result = SCALARS[function].expression(dtype).format("a", "b")
    return f"[]({kind} a, {kind} b) -> {kind} {{ return {result}; }}"


class KernelBuilder:
    """Collects the buffers and sizes that a kernel's body uses, and then writes its signature.

    Everything is numbered in order of use. So twelve equal layers give one source, and none of
    a model's own text gets into it.
    """

    def __init__(
        self,
        storage: Mapping[Tensor, DType],
        writes: Sequence[Tensor],
        known: Mapping[Symbol, int] | None = None,
    ) -> None:
        """The kernel only has to serve calls in which the `known` sizes have these values."""
        self._known = known
        self.buffers: list[Tensor] = list(writes)
        self.variables: dict[str, str] = {}  # the C for each symbol that is not a size
        self.headers: list[str] = []  # that its kernels need besides their own
        self._storage = storage
        self._writes = writes
        self._sizes: set[str] = set()

    def pointer(self, x: Tensor) -> str:
        if x not in self.buffers:
            self.buffers.append(x)
        return f"p{self.buffers.index(x)}"

    def stored_type(self, x: Tensor) -> str:
        return C_TYPES[self._storage[x]]

    def narrowed(self, x: Dim) -> Dim:
        """Substitutes the sizes that the kernel is specialised to."""
        return expr.substitute(x, self._known) if self._known else x

    def index(self, x: Dim) -> str:
        """Renders an index or a size in the kernel's Index type."""
        if expr.may_cancel(x := self.narrowed(x)):
            # Its terms may overflow, which C++ defines for unsigned types alone.
            return f"Index({expr.render(x, lambda atom: f'UIndex({self._render_atom(atom)})')})"
        text = expr.render(x, self._render_atom)
        return text if text.isalnum() else f"({text})"

    def value(self, x: Dim) -> str:
        """Renders a size that is used as data, and so needs all its 64 bits."""

        def render(atom: Atom) -> str:
            if isinstance(atom, Symbol):
                return f"UInt64(sizes[{atom[1:]}])"
            return f"UInt64({self.value(atom.numerator)} / {self.value(atom.denominator)})"

        return f"Int64({expr.render(x, render)})"

    def function(
        self,
        header: str,
        name: str,
        bounds: int | str,
        body: Iterable[str],
        shared_bytes: int = 0,
        leading: Sequence[str] = (),
    ) -> Code:
        """Wraps `body` in a kernel with launch `bounds`. Its first parameters are `leading`."""
        parameters = [*leading, "const Int64* __restrict__ sizes", "int* assert_flag"]
        for x in self.buffers:
            constant = "" if x in self._writes else "const "
            unchanging = " __restrict__" if x.is_constant else ""
            parameters.append(f"{constant}{self.stored_type(x)}*{unchanging} {self.pointer(x)}")
        sizes = [f"const Index {size} = sizes[{size[1:]}];" for size in sorted(self._sizes)]
        head = f'extern "C" __global__ void __launch_bounds__({bounds}) {name}('
        lines = [head, *indented([", ".join(parameters)]), *block(")", [*sizes, *body])]
        includes = (f'#include "{each}"' for each in (header, *self.headers))
        return Code(name, "\n".join([*includes, "", *lines, ""]), shared_bytes)

    def _render_atom(self, atom: Atom) -> str:
        if not isinstance(atom, Symbol):
            return f"quotient({self.index(atom.numerator)}, {self.index(atom.denominator)})"
        if atom not in self.variables:
            self._sizes.add(atom)
        return self.variables.get(atom, atom)


def struct_kernel(header: str, name: str, bounds: int | str, struct: str) -> Code:
    """Instantiates a hand-written kernel, which is a struct of its arguments with a `run`."""
    head = f'extern "C" __global__ void __launch_bounds__({bounds}) {name}'
    lines = block(f"{head}(const __grid_constant__ {struct} kernel)", ["kernel.run();"])
    return Code(name, "\n".join([f'#include "{header}"', "", *lines, ""]))


def wait_or_leave(is_spare: str, work: Dim) -> list[str]:
    """Ends the spare threads, and makes the others wait for the previous kernel.

    If there may be no `work`, spare threads wait too, or else the next kernel could overtake.
    """
    lines = [f"if ({is_spare}) return;", WAIT]
    return lines if expr.nonnegative(work - 1) else lines[::-1]


def unrolled(variable: str, count: int, lines: Iterable[str]) -> list[str]:
    head = f"for (int {variable} = 0; {variable} < {count}; ++{variable})"
    return ["#pragma unroll", *block(head, lines)]


def indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [head + " {", *indented(lines), "}"]
