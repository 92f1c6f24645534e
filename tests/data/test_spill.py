import numpy as np
import pytest
import reference

from fastlr.data.dataset import OnDisk, gather, in_memory, store_final
from fastlr.data.validation import from_csr, to_csr
from fastlr.parts.labels import Labels
from fastlr.parts.records import Records

X, y = reference.text_like(3000)
X.data[: X.indptr[1000]] = 2  # these are stored in one byte


def batches():
    for rows in np.array_split(np.arange(len(y)), 7):
        yield from_csr(X[rows]).with_targets(Labels.of(y[rows].tolist()), None)


def test_each_deal_has_every_row_once_in_new_groups():
    data, deals = gather(batches(), 1 << 20, 1).mixed(), []
    for rng in None, np.random.default_rng(0):
        deals.append(list(data.parts(rng)))
        for places, part in deals[-1]:
            assert (to_csr(part) != X[places]).nnz == 0
            assert np.take(part.labels.names, part.labels.ids).tolist() == y[places].tolist()
        assert sorted(np.concatenate([places for places, _ in deals[-1]])) == list(range(len(y)))
    assert set(deals[0][0][0]) != set(deals[1][0][0])


@pytest.mark.parametrize("room", [1e9, X.nnz * 6])
def test_final_rows_move_to_disk_if_more_come_than_expected(room):
    data = store_final(batches(), 1 << 20, 1, room, expected=1000)
    assert isinstance(data, OnDisk) == (room < 1e9) and data.size()[0] == len(y)
    for places, part in data.parts():
        assert (to_csr(part) != X[places]).nnz == 0


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize("mixes", [False, True])
def test_a_sample_and_the_rest_have_each_row_once(large, is_on_disk, mixes):
    texts = [f"{k} {'x' * (k % 90)}" for k in range(20_000)]
    parts = Records.of(texts, Labels.of([k // 10_000 for k in range(len(texts))])).runs()
    data = gather(parts, 1 << 20, 1) if is_on_disk else in_memory(parts, 1, 1 << 20)
    sample, rest, scale = data.seekable().draw(*data.size(), 0, mixes=mixes)
    drawn, blocks = sample[0].concatenate(sample), [read() for read in rest]
    assert len(drawn) * scale == pytest.approx(len(texts), rel=0.1) and scale > 5
    assert 0.4 < np.take(drawn.labels.names, drawn.labels.ids).mean() < 0.6
    found = [part.texts.text(k) for part in (drawn, *blocks) for k in range(len(part))]
    assert sorted(found) == sorted(texts)
