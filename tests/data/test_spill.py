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
    """Returns the bytes that each number took."""
    cuts = np.array([0, len(array) // 3, len(array)])
    (pieces, packing), out = pack(array, cuts), np.empty_like(array)
    for piece, start, stop in zip(pieces, cuts, cuts[1:], strict=False):
        packing.unpack(
            np.frombuffer(bytearray(piece.tobytes() + bytes(8)), np.uint8), out[start:stop]
        )
    np.testing.assert_array_equal(out, array)
    return sum(piece.nbytes for piece in pieces) / max(len(array), 1)


@given(
    st.lists(decimals | st.floats(allow_nan=False, allow_infinity=False, width=32)),
    st.integers(0, 300),
    st.sampled_from([1.0, 1 / 3]),
    st.sampled_from([np.float32, np.float64]),
)
def test_packing_loses_nothing(numbers, copies, common, dtype):
    round_trip(np.array([common] * copies + numbers, dtype))


@pytest.mark.parametrize(
    ("numbers", "size"),
    [
        ([1 / 3, 1 / 3], 0),
        ([1.0, 3.0], 1),
        ([0.123456, -2.5], 4),
        ([1 / 3, 1], 8),
        ([1e150, 1], 8),
        ([0, 65535], 2),
        ([0, -1], 4),
        (np.int32([5, 2**24 - 1, 65536]), 3),
        (np.int32([5, 2**24]), 4),
        (np.float32([1 / 3, 1 / 7] * 50), 1),
        (np.float32([1 / 3] * 6000 + [k / 7 for k in range(2000)]), pytest.approx(2, abs=0.01)),
    ],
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
