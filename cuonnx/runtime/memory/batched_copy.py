"""Makes many small copies with one launch. A decoder's cache alone is some hundred arrays."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence

from cuonnx.codegen.builder import struct_kernel
from cuonnx.cuda.protocol import Backend

_ROOM = 64  # copies in one launch
_THREADS = 256
_SHARE = 1 << 14  # bytes for one block, until there are enough blocks
_MAX_BLOCKS = 4096
_MAX_GUARDED_BLOCKS = 512  # Each reads the flags from the host's memory.
_TABLE_BYTES = 8 * (3 + 3 * _ROOM)

CODE = struct_kernel("misc/batched_copy.cu", "batched_copy", _THREADS, f"BatchedCopy<{_ROOM}>")


class CopyBatcher:
    """Collects copies until `launch` starts them together."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._copies: list[int] = []

    def add(self, to: int, source: int, size: int) -> None:
        """Queues a copy, each side of which lies on this GPU or in pinned memory."""
        self._copies += to, source, size
        if len(self._copies) == 3 * _ROOM:
            self.launch()

    def discard(self) -> None:
        self._copies = []

    def launch(self) -> None:
        copies, self._copies = self._copies, []
        if len(copies) == 3:
            self._backend.copy(*copies)
        elif copies:
            self._launch(copies, _MAX_BLOCKS, (0, 0))

    def copy_unless(self, flags: tuple[int, int], copies: Sequence[int]) -> None:
        """Starts copies that do nothing if a flag is set. `flags` has their address and number."""
        for n in range(0, len(copies), 3 * _ROOM):
            self._launch(copies[n : n + 3 * _ROOM], _MAX_GUARDED_BLOCKS, flags)

    def _launch(self, copies: Sequence[int], most_blocks: int, flags: tuple[int, int]) -> None:
        count = len(copies) // 3
        blocks = min(-(-max(copies[2::3]) // _SHARE), most_blocks // count)
        table = struct.pack(f"{3 + len(copies)}Q", blocks, *flags, *copies)
        self._kernel(blocks * count, table.ljust(_TABLE_BYTES, b"\0"))

    @functools.cached_property
    def _kernel(self) -> Callable[[int, bytes], None]:
        (function,) = self._backend.load([CODE], index64=False)
        return self._backend.launcher(function, _THREADS)
