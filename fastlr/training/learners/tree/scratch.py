"""Working memory that a thread keeps from node to node: fresh pages cost more than a small fit."""

import math
import threading
from typing import Any

import numpy as np

from fastlr.kernels.simd.access import aligned_zeros


class Scratch(threading.local):
    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}

    def array(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """It has zeros, or whatever its last user left."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = aligned_zeros((size,), np.uint8)
        return self._buffers[name][:size].view(dtype).reshape(shape)

    def places(self, n_features: int) -> np.ndarray:
        """Zeros, which the kernels that borrow them put back."""
        return self.array("places", (n_features,), np.int32)
