"""Chooses between the two kernels of a recurrent layer, and generates the code of its cell."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial

from cuonnx.codegen.builder import C_TYPES, KernelBuilder, indented, literal
from cuonnx.codegen.dedup import KernelCache
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.cuda.launch import Code, LaunchDims
from cuonnx.ir.dtypes import FLOAT32, DType
from cuonnx.ir.extern.rnn import Phase, Recurrence
from cuonnx.ir.scalar.table import Scalar
from cuonnx.ir.symbolic.bounds import Capacity
from cuonnx.kernels.launchable import Bindings, Candidate, Candidates, Launchable, LaunchSpec
from cuonnx.kernels.registry import implements

_UNIT_THREADS = 8
_MAX_THREADS = 512
_MAX_BLOCKS = 8  # of a cluster
_SMALL_LAYER = 48 << 10  # bytes of weights that one block reads in the time of a cluster barrier
_STEP_THREADS, _STEP_UNITS = 256, 8  # of a block of rnn/step.cu
_STEP_ROWS = (4, 32)  # of such a block, without the tensor cores and with them
_MAX_LAUNCHES = 2048
_BYTES_PER_STEP = 400 << 10  # that a persistent block reads for one row in the time of a launch


@implements(Recurrence)
class RecurrentLayer(Launchable):
    """One persistent launch suits a small layer, and a launch for each time step a large one."""

    checks = ()

    def __init__(self, fusion: Fusion, cache: KernelCache) -> None:
        self._x = x = fusion.root
        assert isinstance(x.op, Recurrence)
        self._phases, self._target = x.op.phases, cache.target
        self._directions, self._steps, self._batch = int(x.shape[0]), x.shape[1], x.shape[3]
        _, gates, self._units, padded = map(int, x.args[1].shape)
        self._numbers = (self._units, gates, x.shape[2], x.args[3].shape[1])
        weight_bytes = gates * self._units * padded * x.dtype.itemsize
        is_large = weight_bytes > _SMALL_LAYER
        self._blocks = _MAX_BLOCKS if cache.target.has_clusters and is_large else 1
        self._block_bytes = weight_bytes // self._blocks
        self._rows = 4 if padded * x.dtype.itemsize <= 4096 else 1
        self._few = max(cache.target.sm_count // self._blocks, 1)  # rows that each get a cluster
        is_plain = x.dtype == FLOAT32 and len(self._phases) == 1 and self._units % 4 == 0
        may_step = is_plain and self._rows * self._block_bytes > _BYTES_PER_STEP // 2
        self._step_rows = _STEP_ROWS[: may_step * (1 + cache.target.allows_tensor_cores(x.dtype))]
        self._builder = builder = KernelBuilder(cache.storage, [x])
        self._fields = [builder.pointer(y.base) for y in (*x.args, x)]
        self._fields += map(builder.index, (self._directions, self._steps, self._batch))
        self.buffers, self.rounded = builder.buffers, [self._batch]
        self.padded_rows = [self._steps] * (may_step and not isinstance(self._steps, int))

    def precompiled(self) -> list[Code]:
        return [self._persistent, *self._stepping.values()]

    def candidates(self, bindings: Bindings) -> Candidates:
        capacity = bindings.bounds.capacity
        both = [Candidate("recurrence", partial(self._persistent_launch, capacity))]
        if not self._step_rows or capacity(self._steps) > _MAX_LAUNCHES:
            return Candidates(None, both.__iter__)
        both.append(Candidate("recurrent_step", partial(self._step_launches, capacity)))
        batch = capacity(self._batch)
        rows = max(self._directions * batch / self._few, 1)  # of each cluster
        if rows * self._block_bytes > _BYTES_PER_STEP:
            both.reverse()
        return Candidates((self._persistent, batch), both.__iter__)

    def _persistent_launch(self, capacity: Capacity) -> list[LaunchSpec]:
        batch, directions = capacity(self._batch), self._directions
        clusters = max(min(directions * batch, self._few), directions * -(-batch // self._rows))
        dims = LaunchDims(clusters * self._blocks, self._threads, cluster=self._blocks)
        return [LaunchSpec(self._persistent, dims, self.buffers)]

    def _step_launches(self, capacity: Capacity) -> list[LaunchSpec]:
        batch = capacity(self._batch)
        rows = next((n for n in self._step_rows if n >= batch), self._step_rows[-1])
        blocks = self._directions * -(-batch // rows) * -(-self._units // _STEP_UNITS)
        launch = LaunchSpec(self._stepping[rows], LaunchDims(blocks, _STEP_THREADS), self.buffers)
        return [launch._replace(leading=[time]) for time in range(capacity(self._steps))]

    @property
    def _threads(self) -> int:
        return min(-(-self._units // self._blocks * _UNIT_THREADS // 32) * 32, _MAX_THREADS)

    @cached_property
    def _persistent(self) -> Code:
        traits = (*self._numbers, self._blocks, self._target.max_shared_bytes, self._rows)
        is_few = f"{self._builder.index(self._directions * self._batch)} <= {self._few}"
        lines = [
            f"using Layer = Cells<{C_TYPES[self._x.dtype]}, {', '.join(map(str, traits))}>;",
            f"if ({is_few}) Layer::run<1>(layer, step);",
            f"else Layer::run<{self._rows}>(layer, step);",
        ]
        return self._code("rnn/recurrence.cu", "recurrence", self._threads, lines)

    @cached_property
    def _stepping(self) -> dict[int, Code]:
        def code(rows: int) -> Code:
            traits = (*self._numbers, rows, str(self._x.args[1].is_constant).lower())
            line = f"step(RecurrentStep<{', '.join(map(str, traits))}>{{layer, Index(time)}});"
            return self._code("rnn/step.cu", "recurrent_step", _STEP_THREADS, [line], "Int64 time")

        return {rows: code(rows) for rows in self._step_rows}

    def _code(
        self, header: str, name: str, threads: int, lines: Sequence[str], *leading: str
    ) -> Code:
        dtype, (_, _, states, owns) = self._x.dtype, map(int, self._numbers)
        body = [
            f"const Recurrent<{C_TYPES[dtype]}> layer{{{', '.join(self._fields)}}};",
            "const auto step = [](auto&& block) {",
            *indented(
                line for phase in self._phases for line in _phase(phase, states, owns, dtype)
            ),
            "};",
        ]
        return self._builder.function(header, name, threads, [*body, *lines], 0, leading)


def _phase(phase: Phase, states: int, owns: int, dtype: DType) -> list[str]:
    gates, lines = phase.gates, list[str]()

    def define(text: str) -> str:
        lines.append(f"const auto v{len(lines)} = {text};")
        return f"v{len(lines) - 1}"

    def call(function: Scalar, operands: list[str]) -> str:
        return define(function.cuda.format(*operands))

    counts = {"inputs": len(gates), "acc": len(gates), "states": states, "own": owns}
    operands = [define(f"{name}[{n}]") for name, count in counts.items() for n in range(count)]
    results = phase.formula.apply(operands, lambda value: literal(value, dtype), call)
    lines += [f"states[{n}] = {result};" for n, result in enumerate(results)]
    parameters = ", ".join(f"auto& {name}" for name in counts)
    head = f"block.template phase<{gates.start}, {len(gates)}>([]({parameters}) {{"
    return [head, *indented(lines), "});"]
