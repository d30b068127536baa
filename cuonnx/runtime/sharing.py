"""Where sizes vary widely, lets a coarse bucket serve them until a fine one would pay."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cuonnx.kernels.matmul import Product
from cuonnx.runtime.buckets import Bounds, Buckets, Key
from cuonnx.runtime.device import Device

_MOST_PATIENCE = 64
_MOST_KEYS = 4096
_SECONDS_TO_BIND = 60e-6  # for each launch: to bind it, launch it directly, and capture it
_USUAL_EFFICIENCY = 0.5  # of a product, against the card's peak
_UNKNOWN_PEAK = 1e14


class Sharing:
    def __init__(
        self, rounding: Buckets, products: Sequence[Product], launches: int, device: Device
    ) -> None:
        self._rounding, self._products, self._device = rounding, products, device
        self._price = _SECONDS_TO_BIND * launches
        self._patience: dict[Key, int] = {}  # calls for which the coarse bucket will still serve

    def key(self, fine: Key, fits: Callable[[Bounds], bool]) -> Key:
        """The bucket for this call. A coarse one must never make the arena grow."""
        if fine not in self._patience:
            if len(self._patience) >= _MOST_KEYS:
                self.forget()
            keys = fine, self._rounding.coarse(fine)
            tight, roomy = (self._rounding.bounds(key, None) for key in keys)
            self._patience[fine] = self._calls_to_pay_off(tight, roomy) if fits(roomy) else 0
        self._patience[fine] -= 1
        return self._rounding.coarse(fine) if self._patience[fine] > 0 else fine

    def forget(self) -> None:
        self._patience.clear()

    def _calls_to_pay_off(self, tight: Bounds, roomy: Bounds) -> int:
        """After this many, the spare rows of products have cost as much as a new bucket does."""
        card, target, waste = self._device.card, self._device.target, 0.0
        for product in self._products:
            most, least = (product.operations(b.capacity, b.exact) for b in (roomy, tight))
            peak = card.peak(product.dtype, on_tensor_cores=target.is_coarse(product.dtype))
            waste += (most - least) / (_USUAL_EFFICIENCY * (peak or _UNKNOWN_PEAK))
        return int(min(self._price / waste, _MOST_PATIENCE)) if waste else _MOST_PATIENCE
