"""What the kernels of convolutions and pools share: their images, and their generated epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from cuonnx.compiler import Target
from cuonnx.compiler.fusion import Fusion
from cuonnx.compiler.operands import laid_out
from cuonnx.ir.dtypes import DType, computed
from cuonnx.ir.expr import Dim, content, product, variable
from cuonnx.ir.indexing import split_among, unflatten
from cuonnx.ir.sliding import Sliding, Window
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.elements import Elements, Level, Value
from cuonnx.kernels.few_rows import Boxes
from cuonnx.kernels.source import C_TYPES, Capacity, Code, Geometry, Scope, indented

Way = TypeVar("Way")


class Setting(NamedTuple):
    """All of a launch but the arguments that every generated kernel has."""

    code: Code
    geometry: Geometry
    shared_bytes: int = 0  # no more than the code's
    leading: Sequence[int | Boxes] = ()


class Stencil(Generic[Way]):
    """A Fusion with an anchor. There are several ways to run it, each of which takes any size."""

    def __init__(
        self, fusion: Fusion, storage: Mapping[Tensor, DType], target: Target, groups: int = 1
    ) -> None:
        assert fusion.anchor
        self.fusion, self.anchor, self.target = fusion, fusion.anchor, target
        self.storage = storage
        x = self.anchor
        self.pixels, self.channels = product(x.shape[:-1]), x.shape[-1]
        self.extents: list[Dim] = [self.pixels]
        self.lanes = math.gcd(min(8, 16 // x.dtype.itemsize), content(self.channels // groups))
        self.sum_type = C_TYPES[computed(x.dtype)]
        self.scope = Scope(storage, fusion.writes)
        elements = Elements(fusion, self.scope, self.lanes, loops=("run", "pixel"))
        self.head = [*self._images(), *self._epilogue(elements)]
        self.checks = elements.checks
        self.pointers = [self.scope.pointer(arg.base) for arg in x.args]
        self.buffers = self.scope.buffers

    def guess(self, capacity: Capacity) -> Way:
        """A good way, whose code is among the `usual`."""
        raise NotImplementedError

    def usual(self) -> list[Code]:
        raise NotImplementedError

    def rivals(self, capacity: Capacity) -> list[Way]:
        """The ways that are worth timing."""
        raise NotImplementedError

    def code(self, way: Way) -> Code:
        raise NotImplementedError

    def setting(self, way: Way, capacity: Capacity, address: Callable[[Tensor], int]) -> Setting:
        raise NotImplementedError

    def _images(self) -> list[str]:
        x, spell = self.anchor, self.scope.index
        image, view = x.args[0], laid_out(x.args[0])
        assert isinstance(x.op, Sliding)
        axes = [*zip(x.op.windows, image.shape[1:], x.shape[1:], view.strides[1:], strict=False)]
        kinds, values = [], []
        for window, inputs, outputs, pitch in [(Window(1), 1, 1, 0)] * (3 - len(axes)) + axes:
            padded = str(not window.stays_inside(inputs, outputs)).lower()
            kinds.append(f"Axis<{window.taps}, {window.stride}, {window.dilation}, {padded}>")
            values.append(f"{{{', '.join(map(spell, (inputs, outputs, window.start, pitch)))}}}")
        first = f"{self.scope.pointer(image.base)} + {spell(view.offset)}"
        fields = [first, spell(image.shape[0]), spell(view.strides[0]), *values]
        kind = f"Images<{C_TYPES[x.dtype]}, {', '.join(kinds)}>"
        return [f"const {kind} images{{", *indented([", ".join(fields) + "};"])]

    def _epilogue(self, elements: Elements) -> list[str]:
        x, fusion = self.anchor, self.fusion
        channel = variable("run", self.channels // self.lanes) * self.lanes + elements.lane
        terms = [f"sums.lanes[{self.scope.index(elements.lane)}]"]
        for bias in x.args[2:]:
            terms.append(elements.value(bias.base, unflatten(channel, bias.base.shape)).text)
        elements.statements[Level.LANE].append(f"const {self.sum_type} sum = {' + '.join(terms)};")
        elements.given[x] = Value("sum", Level.LANE)
        position = variable("pixel", self.pixels) * self.channels + channel
        packs, stores = elements.stores(fusion.stores, split_among(fusion.axes, position))
        for_run, for_pixel, for_lane = elements.end_pass()
        lines = [*packs, *elements.each_lane(for_lane), *stores]
        for head, before in (
            (f"return [=](const Pack<{self.sum_type}, {self.lanes}>& sums)", for_pixel),
            ("return [=](Index pixel)", for_run),
            ("const auto epilogue = [=](Index run)", []),
        ):
            lines = [*before, head + " {", *indented(lines), "};"]
        return lines
