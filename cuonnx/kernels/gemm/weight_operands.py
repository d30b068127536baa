"""Generates the operands and the epilogue of the GEMMs that read their weights into registers."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from cuonnx.codegen.builder import C_TYPES, WAIT, KernelBuilder, block
from cuonnx.codegen.dedup import KernelCache
from cuonnx.codegen.epilogue import Epilogue, generate_epilogue
from cuonnx.codegen.reduction import generate_in_each_block
from cuonnx.compiler.lowered_ops import WeightOnlyGemm
from cuonnx.compiler.passes.operands import laid_out
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.cuda.launch import Code
from cuonnx.ir.tensor import Tensor


class WeightOperands:
    """One Fusion: a WeightOnlyGemm or a Linear with weights of 16 bits, and its epilogue."""

    def __init__(self, fusion: Fusion, cache: KernelCache, norm: Fusion | None = None) -> None:
        """With a `norm`, the activations are the one row that it computes in each block."""
        self._fusion, self.norm, self.target, self.parts = fusion, norm, cache.target, fusion.parts
        self.x = x = fusion.anchor or fusion.root
        self.k, self.n = int(x.args[0].shape[1]), int(x.shape[1]) // fusion.parts
        self.bits = x.op.bits if isinstance(x.op, WeightOnlyGemm) else 16
        self._builder = KernelBuilder(cache.storage, fusion.writes + (norm.writes if norm else []))
        self.buffers = self._builder.buffers  # They are complete once there is some code.
        self._codes: dict[str, Code] = {}
        self.prologue = functools.cache(self._prologue)

    @functools.cached_property
    def epilogue(self) -> Epilogue:
        return generate_epilogue(self._fusion, self._builder, 1)

    def call(self, function: str, *more: object) -> str:
        """Begins a call of a template whose first arguments are K, N and the parts."""
        numbers = (str(x).lower() if isinstance(x, bool) else str(x) for x in more)
        return f"{function}<{self.k}, {self.n}, {self.parts}, {', '.join(numbers)}>("

    def _prologue(self, threads: int) -> str:
        """Generates the lambda with which a block of so many threads waits for its activations."""
        lines, lanes = [WAIT], 16 // self.x.dtype.itemsize
        if self.norm:
            lines = generate_in_each_block(self.norm, self._builder, lanes, threads, "normed")
        return "\n    ".join(block("[&]", lines))

    def code(self, header: str, name: str, bounds: str, call: str, *leading: str) -> Code:
        """Makes a kernel that ends the `call` with the activations, epilogue and weights."""
        if call not in self._codes:
            *lines, weights = self._lines
            body = [*lines, f"{call}a, epilogue, {weights});"]
            self._codes[call] = self._builder.function(header, name, bounds, body, 0, leading)
        return self._codes[call]

    @functools.cached_property
    def _lines(self) -> Sequence[str]:
        """The statements that describe the operands, and last of all the weights' arguments."""
        x, render, pointer = self.x, self._builder.index, self._builder.pointer
        kind, lines = C_TYPES[x.dtype], [*self.epilogue.lines]

        def rows(y: Tensor) -> str:
            view = laid_out(y)
            sizes = ", ".join(map(render, (view.strides[0], y.shape[0])))
            return f"{{{pointer(y.base)} + {render(view.offset)}, {sizes}}}"

        if self.norm:
            lines.append(f"alignas(16) __shared__ {kind} normed[{self.k}];")
            lines.append(f"const Rows<const {kind}> a{{normed, 0, {render(x.shape[0])}}};")
        else:
            lines.append(f"const Rows<const {kind}> a{rows(x.args[0])};")
        if not isinstance(x.op, WeightOnlyGemm):
            return [*lines, f"DenseWeights<{kind}>{rows(x.args[1].transposed)}"]
        siblings = x.op.siblings(x.args)
        zero = C_TYPES[siblings[0][2].dtype] if x.op.has_zeros else "Symmetric"
        form = f"{kind}, {x.op.bits}, {x.op.block}, {self.k}, {zero}"
        pointers = ([*(pointer(y.base) for y in each), "nullptr"][:3] for each in siblings)
        fields = zip(pointers, siblings, strict=True)
        weights = (f"Weights{{{', '.join(own)}, {each[0].shape[0]}}}" for own, each in fields)
        return [*lines, f"using Weights = QuantizedWeights<{form}>;", ", ".join(weights)]
