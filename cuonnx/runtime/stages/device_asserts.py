"""Flags that kernels set on a bad index or divisor. They lie on the host, so they need no copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from cuonnx.cuda.protocol import Backend
from cuonnx.ir.tensor import Tensor


class DeviceAsserts:
    """Holds a flag for each kernel of a Plan that has asserts, and the message of each assert."""

    def __init__(self, checks: Mapping[Tensor, Sequence[str]], backend: Backend) -> None:
        """`checks` lists the messages of each kernel, by the root of its step."""
        roots = [root for root, messages in checks.items() if messages]
        self._messages = [checks[root] for root in roots]
        self._flags = np.zeros(0, np.int32)
        if roots:
            self._flags = backend.allocate_pinned(4 * len(roots)).view(np.int32)
            self._flags[:] = 0
        self._clear = self._flags.tobytes()
        self.flags = self._flags.ctypes.data, len(roots)  # their address and number
        self.addresses = {root: self._flags.ctypes.data + 4 * n for n, root in enumerate(roots)}

    def take(self) -> str:
        """Clears the flags, and gives the first failure's message, if any. The GPU must be idle."""
        if self._flags.tobytes() == self._clear:
            return ""
        first = int(self._flags.nonzero()[0][0])
        message: str = self._messages[first][self._flags[first] - 1]
        self._flags[:] = 0
        return message
