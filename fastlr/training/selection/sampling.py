"""Some of very many rows, to choose on. The best C is the variance of the true weights, which does
not depend on how many rows there are, once they are many."""

from dataclasses import replace

import numpy as np

from fastlr.data.dataset import P
from fastlr.training.examples import Examples

_ENOUGH_ROWS, _ROWS_A_CLASS = 250_000, 1000
_LEAST_SHARE, _MOST_SHARE = 1 / 16, 1 / 4
_LOTS = 1 << 12  # a fold goes by the high bits of a key, and a sample by these low ones


def sample_share(rows: int, classes: int) -> float:
    """1 where a sample would save too little."""
    share = max(max(_ENOUGH_ROWS, _ROWS_A_CLASS * classes) / max(rows, 1), _LEAST_SHARE)
    return share if share <= _MOST_SHARE else 1.0


def drawn(part: P, share: float) -> P:
    if share == 1:
        return part
    return part.take(part.row_keys % np.uint32(_LOTS) < share * _LOTS)


def row_sample(examples: Examples) -> Examples:
    """`examples` themselves if they are few, or if the sample would lack a class."""
    if (share := sample_share(examples.summary.rows, len(examples.classes))) == 1:
        return examples
    sample = replace(examples, data=examples.data.store(drawn, share).mixed())
    is_fair = ((sample.summary.class_totals > 0) == (examples.summary.class_totals > 0)).all()
    return sample if is_fair else examples
