import numba
import numpy as np
import pytest
from scipy import special

from fastlr.kernels import loss
from fastlr.kernels.simd import load, store

MARGINS = np.r_[np.linspace(-55, 55, 1594), -1000, 1000, 0, 1e-20, -1e-20, 1e30]
UNIT = np.r_[np.linspace(0, 1, 1500), np.logspace(-30, 0, 100)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("function", "exact", "x"),
    [
        (loss.exp, np.exp, -np.abs(MARGINS)),
        (loss.log, np.log, np.logspace(-30, 30, 1600)),
        (loss.log1p, np.log1p, UNIT),
        (loss.sigmoid, special.expit, MARGINS),
        (loss.log_sigmoid, special.log_expit, MARGINS),
        (loss.binary_entropy, lambda p: special.entr(p) - special.xlog1py(1 - p, -p), UNIT),
    ],
)
def test_lanes_agree_with_the_c_library(function, exact, x, dtype):
    @numba.njit
    def apply(lanes):
        for k in range(len(lanes)):
            store(lanes, k, function(load(lanes, k)))

    x = x.astype(dtype)
    lanes = x.reshape(-1, 16).copy()
    apply(lanes)
    np.testing.assert_allclose(lanes.ravel(), exact(x.astype(float)), rtol=8 * np.finfo(dtype).eps)
