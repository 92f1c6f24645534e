"""What a multilabel `TextClassifier` predicts after it was fitted on a 0/1 matrix."""

from typing import Any

import numpy as np


class LabelLists(list[list[int]]):
    """Each row's labels. NumPy, and so scikit-learn's metrics, see the 0/1 matrix instead."""

    def __init__(self, rows: list[list[int]], labels: int) -> None:
        super().__init__(rows)
        self._labels = labels

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return LabelLists, (list(self), self._labels)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if np.dtype(dtype) == np.dtype(object):
            return np.array(list(self), object)
        matrix = np.zeros((len(self), self._labels), dtype or int)
        for row, labels in enumerate(self):
            matrix[row, labels] = 1
        return matrix
