"""Copies arrays between the host and the GPU, through pinned staging memory where that pays."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cuonnx import forks
from cuonnx.cuda.protocol import ALIGNMENT, Backend, aligned
from cuonnx.ir.dtypes import Array, DType
from cuonnx.ir.external_data import ExternalArray
from cuonnx.ir.symbolic.bounds import power_of_two
from cuonnx.ir.values import Value
from cuonnx.runtime.memory import memcpy_pool
from cuonnx.runtime.memory.batched_copy import CopyBatcher

_MIN_SHARED = 4 << 20  # bytes of an upload that is worth waking threads for
_OWN_SHARE = 0.28  # of such an upload, for the thread that needs no waking
_MIN_STAGING = 1 << 20
_MAX_STAGING = 32 << 20
_MIN_LEASED = 1 << 16  # a smaller output is cheaper to copy than to find a block for
_MIN_PINNED = 2 << 20  # Pinning is slow, so small blocks are cut from one piece.
_MAX_SPARE = 16  # times its size: the largest block that an output may take
_MAX_LEASED = 256 << 20
_MAX_BATCHED = 1 << 16  # bytes from the host; the copy engine is faster for more


class Transfers:
    """Starts asynchronous uploads and downloads, which have all arrived after `finish`."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._pool = _PinnedPool(backend)
        self._batch = CopyBatcher(backend)
        self._begin()

    def _begin(self) -> None:
        self._staging = np.empty(0, np.uint8)
        self._start = self._used = 0
        self._downloads: list[tuple[Array, Array]] = []
        self._sources: list[Array] = []  # that the driver may still be reading

    def gathered(self, feeds: Mapping[str, Value]) -> Mapping[str, Value]:
        """Returns the feeds, with a local copy of each array that lies on another GPU."""
        return {name: self._local(value) for name, value in feeds.items()}

    def upload_all(self, uploads: Iterable[tuple[int, Array]]) -> None:
        """Uploads in a batch. This is only for data that kernels read after their PDL wait."""
        backend = self.backend
        for address, array in uploads:
            if not (size := array.nbytes):
                continue
            if backend.owns(array):
                if backend.is_dense_here(array):
                    self._batch.add(address, backend.address(array), size)
                    continue
            elif size <= _MAX_BATCHED:
                self._batch.add(address, self._staged(array), size)
                continue
            self.upload(address, array)
        self.flush()

    def upload_region(self, start: int, end: int, uploads: Sequence[tuple[int, Array]]) -> None:
        """Does `upload_all` for arrays that have all from `start` to `end` to themselves."""
        size = end - start
        if not 0 < size <= _MAX_BATCHED or any(self.backend.owns(x) for _, x in uploads):
            return self.upload_all(uploads)
        at = self._stage(size)  # One plain copy starts sooner than a kernel.
        for address, array in uploads:
            np.ndarray(array.shape, array.dtype, self._staging, at + address - start)[...] = array
        return self.backend.copy(start, self._start + at, size)

    def upload(self, address: int, array: Array) -> None:
        """Starts to copy an array of the host or the GPU, which must not change until `finish`."""
        backend = self.backend
        if backend.owns(array):
            dense = array if array.flags.c_contiguous else array.copy(order="C")
            backend.copy(address, backend.address(dense), dense.nbytes)
        elif array.nbytes <= _MAX_BATCHED:
            backend.copy(address, self._staged(array), array.nbytes)
        elif array.nbytes < _MIN_SHARED:  # The driver overlaps its own staging with the copy.
            self._sources.append(dense := np.ascontiguousarray(array))
            backend.copy(address, dense.ctypes.data, dense.nbytes)
        else:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for done in range(0, data.size, _MAX_STAGING):
                self._upload_in_parts(address + done, data[done : done + _MAX_STAGING])

    def upload_external(self, address: int, array: ExternalArray, dtype: DType) -> None:
        """Uploads and casts external data. Each piece is read straight into staging memory."""
        for start, count in array.pieces(dtype):
            at = self._stage(size := count * dtype.itemsize)
            array.read_into(self._staging[at : at + size].view(dtype), start)
            self.backend.copy(address + start * dtype.itemsize, self._start + at, size)

    def download(self, address: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """Starts to copy into a new host array, which belongs to the caller."""
        size = math.prod(shape) * dtype.itemsize
        if size < _MIN_LEASED:
            result, at = np.empty(shape, dtype), self._stage(size)
            self._batch.add(self._start + at, address, size)
            self._downloads.append((result, np.ndarray(shape, dtype, self._staging, at)))
        else:
            result = self.allocate_output(shape, dtype)
            self.backend.copy(result.ctypes.data, address, size)
        return result

    def allocate_output(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Allocates an array for the caller, pinned so that the GPU can fill it directly."""
        return self._pool.acquire(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def duplicate(self, address: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """Starts to copy into a new GPU array, which belongs to the caller."""
        array = self.backend.empty(shape, dtype)
        self._batch.add(self.backend.address(array), address, array.nbytes)
        return array

    def fill_unless(self, flags: tuple[int, int], fills: Iterable[tuple[Array, int]]) -> None:
        """Starts to fill GPU arrays from addresses, unless a device assert sets one of `flags`."""
        address = self.backend.address
        copies = [n for array, source in fills for n in (address(array), source, array.nbytes)]
        self._batch.copy_unless(flags, copies)

    def flush(self) -> None:
        """Starts the downloads and duplications that have been held back to go together."""
        self._batch.launch()

    def finish(self) -> None:
        self._batch.launch()
        self.backend.synchronize()
        downloads, self._downloads, self._sources, self._used = self._downloads, [], [], 0
        for result, staged in downloads:
            result[...] = staged

    def abort(self) -> None:
        """Waits for the copies that have started, drops the others, and frees pinned memory."""
        self._batch.discard()
        self.backend.synchronize()
        self._pool.release_free_blocks()
        self._begin()  # Threads may still be filling the old staging memory.

    def _local(self, value: Value) -> Value:
        if isinstance(value, list):
            return [*map(self._local, value)]
        return self.backend.local(value) if self.backend.owns(value) else value

    def _staged(self, array: Array) -> int:
        at = self._stage(array.nbytes)
        np.ndarray(array.shape, array.dtype, self._staging, at)[...] = array
        return self._start + at

    def _upload_in_parts(self, address: int, data: Array) -> None:
        """The driver takes the first part as it is, while other threads stage the rest."""
        own = int(data.size * _OWN_SHARE) // ALIGNMENT * ALIGNMENT
        rest, at = data[own:], self._stage(data.size - own)
        staged, step = self._staging[at : at + rest.size], -(-rest.size // memcpy_pool.THREADS)
        parts = [(staged[n : n + step], rest[n : n + step]) for n in range(0, rest.size, step)]
        wait = memcpy_pool.start_copies(parts)
        self._sources.append(data)
        self.backend.copy(address, data.ctypes.data, own)
        wait()
        self.backend.copy(address + own, self._start + at, rest.size)

    def _stage(self, size: int) -> int:
        """Reserves `size` bytes of staging memory, and gives their offset."""
        if self._used + size > self._staging.size:
            wanted = min(max(2 * (self._used + size), _MIN_STAGING), _MAX_STAGING)
            self.finish()
            if wanted > self._staging.size:
                self._staging = self.backend.allocate_pinned(wanted)
                self._start = self._staging.ctypes.data
        at, self._used = self._used, self._used + aligned(size)
        return at


class _PinnedPool:
    """Pinned blocks for large outputs. A block comes back when the last view of it is dropped."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._free: dict[int, list[Array]] = defaultdict(list)
        self._pieces: list[weakref.ref[Array]] = []  # Each lasts as long as any of its blocks.

    def acquire(self, size: int) -> Array:
        """Gives bytes that are pinned, unless callers hold on to too many already."""
        length = roomier = power_of_two(max(size, _MIN_LEASED))
        while roomier <= _MAX_SPARE * length:
            if self._free[roomier]:
                return np.asarray(_PinnedLease(self._free[roomier], size))
            roomier *= 2
        wanted = max(length, _MIN_PINNED)
        if self._total() + wanted > _MAX_LEASED:
            self.release_free_blocks()
        if self._total() + wanted > _MAX_LEASED:
            return np.empty(size, np.uint8)
        piece = self._backend.allocate_pinned(wanted)
        forks.in_children(piece, forks.leak)  # An output may keep it longer than its session.
        self._pieces.append(weakref.ref(piece))
        self._free[length] += np.split(piece, wanted // length)
        return np.asarray(_PinnedLease(self._free[length], size))

    def release_free_blocks(self) -> None:
        for blocks in self._free.values():
            blocks.clear()

    def _total(self) -> int:
        self._pieces = [piece for piece in self._pieces if piece() is not None]
        return sum(getattr(piece(), "size", 0) for piece in self._pieces)


class _PinnedLease:
    """The base of an output array, which returns its block to the pool when it is dropped."""

    _block: Array = None  # until it has one; Ctrl-C may come first

    def __init__(self, home: list[Array], size: int) -> None:
        self._home, self._block = home, home.pop()
        self.__array_interface__ = self._block[:size].__array_interface__

    def __del__(self) -> None:
        if self._block is not None:
            self._home.append(self._block)
