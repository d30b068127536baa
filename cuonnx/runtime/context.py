"""A call's state on the GPU, and its recovery after a call that has stopped half way."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from cuonnx.cuda.protocol import Backend
from cuonnx.errors import InvalidArgument
from cuonnx.ir.dtypes import Array
from cuonnx.runtime.autotune import Autotuner
from cuonnx.runtime.memory.arena import Arena
from cuonnx.runtime.memory.transfers import Transfers
from cuonnx.runtime.memory.weights import Weights
from cuonnx.runtime.stages.device_asserts import DeviceAsserts

_Result = TypeVar("_Result")


class SharedState:
    """What all contexts of a session share. `lock` guards it, and the Programs and their stages."""

    def __init__(self, backend: Backend, *, captures: bool, tunes: bool) -> None:
        self.captures, self.weights = captures, Weights()
        self.autotuner = Autotuner(backend, enabled=tunes)
        self.lock = threading.RLock()  # Unlike a Lock, it cannot be released by the wrong thread.


class ExecutionContext:
    """Owns what one call at a time needs on the GPU: a stream, an arena, and staging memory."""

    def __init__(self, backend: Backend, shared: SharedState, *, is_first: bool) -> None:
        self.backend, self.shared, self.is_first = backend, shared, is_first
        self.weights, self.autotuner = shared.weights, shared.autotuner
        self.transfers = Transfers(backend)
        self.arena = Arena(backend, self.transfers)
        self._yields_lock = False
        self.unchecked: dict[DeviceAsserts, None] = {}  # of the stages that may still be running
        self._side_transfers: Transfers | None = None
        self._needs_recovery = False
        self._busy_stream: int | None = None  # that of the last call, if it did not wait

    def run(
        self, work: Callable[[], _Result], follow_caller: bool = False, waits: bool = True
    ) -> _Result:
        """Does `work` on the GPU and waits for it. The context stays usable whatever ends that.

        With `follow_caller`, the work is ordered after that on the caller's current stream.
        Unless it `waits`, the next call in this context does that, and raises the failed asserts.
        """
        with self.backend.activate(follow_caller=follow_caller):
            if self._busy_stream not in (None, self.backend.stream):
                self.backend.wait_for_all_streams()
            self._busy_stream = None if waits else self.backend.stream
            if self._needs_recovery:  # The last recovery was itself interrupted.
                self._recover()
            try:
                self._needs_recovery = True
                result = work()
                if waits:
                    self.finish(always=follow_caller)
                self._needs_recovery = False
            except BaseException as error:
                # A failed assert is the likely cause of any later error.
                if (message := self._recover()) and isinstance(error, Exception):
                    raise InvalidArgument(message) from None
                raise
        return result

    def with_lock(self, work: Callable[[], _Result], *, yields: bool) -> _Result:
        """Does `work` under the shared lock. If it `yields`, others take that while it waits."""
        lock = self.shared.lock
        try:  # Ctrl-C may come while the lock is yielded, so a `with` could not release it.
            lock.acquire()
            self._yields_lock = yields
            result = work()
            self._yields_lock = False
            lock.release()
        except BaseException:
            self._yields_lock = False
            with contextlib.suppress(RuntimeError):
                while True:
                    lock.release()
            raise
        return result

    def without_yielding(self, work: Callable[[], _Result]) -> _Result:
        """Does `work`, inside `with_lock`, with no other thread's turn in between."""
        yielded, self._yields_lock = self._yields_lock, False
        try:
            return work()
        finally:
            self._yields_lock = yielded

    def upload_meanwhile(self, uploads: Iterable[tuple[int, Array]]) -> None:
        """Completes these copies from the host without waiting for the stages that are running."""
        self._side_transfers = self._side_transfers or Transfers(
            self.backend.sibling(own_stream=True)
        )
        for address, array in uploads:
            self._side_transfers.upload(address, array)
        self._side_transfers.finish()

    def finish(self, *, always: bool = False) -> None:
        """Waits for the stages that have been launched, and raises their first failed assert."""
        if not (self.unchecked or always):
            return
        if self._yields_lock:
            try:
                self.shared.lock.release()
                self.transfers.finish()
            finally:
                self.shared.lock.acquire()
        else:
            self.transfers.finish()
        if message := self._take_failed_assert():
            raise InvalidArgument(message)

    def shrink(self) -> None:
        """Frees all that the next call can allocate again without compiling."""
        self._abort_transfers()
        self.arena.release()
        self.backend.shrink()

    def release(self) -> None:
        """Frees the libraries' workspace too."""
        self.shrink()
        self.backend.reset()

    def _recover(self) -> str:
        """Clears up after a call that has stopped half way, and gives its first failed assert."""
        self._abort_transfers()
        message = self._take_failed_assert()
        self._needs_recovery = False
        return message

    def _abort_transfers(self) -> None:
        for transfers in filter(None, (self.transfers, self._side_transfers)):
            transfers.abort()

    def _take_failed_assert(self) -> str:
        messages = [message for asserts in self.unchecked if (message := asserts.take())]
        self.unchecked.clear()
        return messages[0] if messages else ""
