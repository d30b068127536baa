"""The feeds that calls may update in place, such as a decoder's KV caches."""

from __future__ import annotations

from collections.abc import Mapping

from cuonnx.ir.dtypes import Array


class States:
    """GPU arrays by their inputs' names. Calls that are given the same States check them once.

    A call that succeeds may also put its other outputs straight into their `targets`.
    """

    def __init__(self, arrays: Mapping[str, Array], targets: Mapping[str, Array]) -> None:
        self.arrays, self.names, self.targets = arrays, (*arrays,), targets
        # A string remembers its hash.
        self.signature = repr([(name, type(x), x.dtype, x.shape) for name, x in arrays.items()])


NO_STATES = States({}, {})
