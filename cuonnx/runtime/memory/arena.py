"""The one block of GPU memory that holds a session's sizes, inputs and intermediate tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cuonnx.cuda.protocol import Backend, Memory
from cuonnx.errors import OutOfMemory
from cuonnx.runtime.memory.transfers import Transfers

_MIN_REGROWN = 64 << 20  # Each move costs every graph, so sizes that grow get room at once.


class Arena:
    """A block of GPU memory that grows on demand. Kernels read the call's sizes at its start."""

    def __init__(self, backend: Backend, transfers: Transfers) -> None:
        self.address = 0
        self.size = 0
        self.generation = 0  # changes when the arena moves, which voids every address in it
        self._backend, self._transfers = backend, transfers
        self._memory: Memory | None = None
        self._sizes: Sequence[int] | None = None

    @property
    def is_large(self) -> bool:
        return self.size > _MIN_REGROWN

    def reserve(self, size: int) -> None:
        if size > self.size:
            roomy = max(size, 2 * self.size, _MIN_REGROWN * (self.size > 0))
            self._transfers.finish()
            self.release()
            try:
                self._take(roomy)
            except OutOfMemory:
                self._take(size)

    def release(self) -> None:
        """Frees the memory. The GPU must be idle."""
        self.generation += 1
        self._memory, self._sizes, self.size = None, None, 0

    def _take(self, size: int) -> None:
        memory = self._backend.allocate(size)
        self._memory, self.address, self.size = memory, memory.ptr, size

    def write_sizes(self, sizes: tuple[int, ...]) -> None:
        if sizes is not self._sizes and sizes != self._sizes:
            self._sizes = None
            self._transfers.upload(self.address, np.array(sizes or [0], np.int64))
            self._sizes = sizes
