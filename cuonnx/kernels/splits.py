"""Sets up the blocks that split one reduction: as a cluster, or else through global memory."""

from __future__ import annotations

from dataclasses import dataclass

from cuonnx.compiler.target import Target
from cuonnx.cuda.protocol import Backend

_GROUPS = 1024
_RESULT_BYTES = 8 << 20


@dataclass(frozen=True)
class Splits:
    """The Python side of splits.cuh, for one Target."""

    target: Target

    @property
    def parameters(self) -> list[str]:
        """The leading parameters that a kernel needs for its `value`."""
        return [] if self.target.has_clusters else ["unsigned* arrivals"]

    @property
    def value(self) -> str:
        in_memory = f"MemorySplit<{_GROUPS}>{{arrivals}}"
        return "ClusterSplit{}" if self.target.has_clusters else in_memory

    def arguments(self, count: int, backend: Backend) -> list[int]:
        """Gives the `parameters` for a launch in which `count` blocks share each reduction."""
        if self.target.has_clusters:
            return []
        return [backend.scratch(4 * _GROUPS + _RESULT_BYTES) if count > 1 else 0]

    def cluster(self, count: int) -> int:
        return count if self.target.has_clusters else 1

    def fits(self, groups: int, count: int, block_bytes: int) -> bool:
        """True if there is room for the results of `count` blocks in each of the `groups`."""
        has_room = groups <= _GROUPS and groups * count * block_bytes <= _RESULT_BYTES
        return count == 1 or self.target.has_clusters or has_room
