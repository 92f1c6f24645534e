import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

from fastlr.data.dataset import gather
from fastlr.data.spill import pack
from fastlr.data.validation import from_csr, to_csr
from fastlr.parts.labels import Labels

decimals = st.builds(
    lambda m, k: float(f"{m}e-{k}"), st.integers(-(2**32), 2**32), st.integers(0, 9)
)


def round_trip(array):
    packed, packing = pack(array)
    packing.unpack(packed, out := np.empty_like(array))
    np.testing.assert_array_equal(out, array)
    return packed.itemsize


@given(
    st.lists(decimals | st.floats(allow_nan=False, allow_infinity=False, width=32)),
    st.integers(0, 300),
    st.sampled_from([np.float32, np.float64]),
)
def test_packing_loses_nothing(numbers, ones, dtype):
    round_trip(np.array([1.0] * ones + numbers, dtype))


@pytest.mark.parametrize(
    ("numbers", "size"),
    [([1.0, 3.0], 1), ([0.123456, -2.5], 4), ([1 / 3], 8), ([1e150], 8), ([65535], 2), ([-1], 4)],
)
def test_packed_sizes(numbers, size):
    assert round_trip(np.array(numbers)) == size


def test_each_deal_has_every_row_once_in_new_groups():
    X, y = reference.text_like(3000)
    parts = [
        from_csr(X[rows]).with_targets(Labels.of(y[rows].tolist()), None)
        for rows in np.array_split(np.arange(len(y)), 7)
    ]
    data, deals = gather(parts, 1 << 20, 1).mixed(), []
    for rng in None, np.random.default_rng(0):
        deals.append(list(data.parts(rng)))
        for places, part in deals[-1]:
            assert (to_csr(part) != X[places]).nnz == 0
            assert np.take(part.labels.names, part.labels.ids).tolist() == y[places].tolist()
        assert sorted(np.concatenate([places for places, _ in deals[-1]])) == list(range(len(y)))
    assert set(deals[0][0][0]) != set(deals[1][0][0])
