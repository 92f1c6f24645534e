"""The proof behind `gap_`: any feasible dual point gives a lower bound on the optimum.

With duals α, v(α) = Σ cᵢ·yᵢ·αᵢ·xᵢ and the penalty's conjugate R*,

    optimum ≥ Σ cᵢ·entropy(αᵢ) − R*(v),    provided that Σ cᵢ·yᵢ·αᵢ = 0,

the last being the price of an intercept with no penalty.
"""

import numpy as np

from fastlr.solve.passes import Sums
from fastlr.solve.problem import Problem
from fastlr.solve.wave import dots

_ROUNDING = 1e-13  # of float64 sums, relative
_BALANCED = 1e-10  # an imbalance above this share of Σ cᵢ·αᵢ is no rounding error


def balancing_shrink(problem: Problem, dual_sums: np.ndarray) -> np.ndarray:
    """Return a factor in [0, 1] for the duals of each group of rows, after which Σ cᵢ·yᵢ·αᵢ = 0."""
    if not problem.options.fit_intercept:
        return np.ones_like(dual_sums)
    if not problem.wave.softmax:
        return np.divide(
            dual_sums.min(axis=0), dual_sums, out=np.ones_like(dual_sums), where=dual_sums > 0
        )
    # As much must flow out of each class as into it: a Markov chain's stationary distribution.
    live = np.flatnonzero(problem.live)
    rates = dual_sums.reshape(len(dual_sums), -1)[np.ix_(live, live)]
    rates = rates / (rates.max() or 1.0)
    factors = np.ones(len(dual_sums))
    try:
        solved = np.linalg.solve(np.diag(rates.sum(axis=1)) - rates.T + 1, factors[live])
        factors[live] = np.clip(solved / solved.max(), 0, 1)
    except np.linalg.LinAlgError:
        pass  # `lower_bound` sees the imbalance
    return np.ones_like(dual_sums) * factors[:, None, None]


def dual_objective(
    problem: Problem, entropy: np.ndarray, v: np.ndarray, blocks: np.ndarray | None = None
) -> np.ndarray:
    """Return entropy − R*(v), where R*(v) = ‖max(|v| − l1, 0)‖² / (2·l2)."""
    wave, l1, l2 = problem.wave, problem.options.l1, problem.options.l2
    if not l1:
        return wave.per_problem(entropy - dots(v, v, blocks) / (2 * l2))
    # R*(v) is 0 once every |vⱼ| ≤ l1. Scaling the duals by t ≤ 1 scales v by t and, since the
    # entropy is concave and 0 at 0, leaves at least t times the entropy.
    size = np.abs(v)
    largest = size[:, :-1].max(axis=1, initial=l1)
    bound = wave.per_problem(entropy) * l1 / (largest.max() if wave.softmax else largest)
    if l2:
        excess = np.maximum(size - l1, 0)
        bound = np.maximum(bound, wave.per_problem(entropy - dots(excess, excess) / (2 * l2)))
    return bound


def lower_bound(
    problem: Problem, sums: Sums, weights: np.ndarray, blocks: np.ndarray | None = None
) -> np.ndarray:
    """Return for each lane, or those of `blocks`, a number that its problem's optimum is not
    below."""
    wave = problem.wave
    bound = dual_objective(problem, sums.entropy, sums.neg_grad, blocks)
    if problem.options.fit_intercept:
        imbalance = np.abs(sums.neg_grad[:, -1])
        bound -= wave.per_problem(imbalance * (1 + 2 * np.abs(weights[:, -1])))
        total = wave.per_problem(sums.dual_sums.sum(axis=0))
        bound[wave.per_problem(imbalance) > _BALANCED * total] = 0
    return np.fmax(bound, 0)


def relative_gap(objective: np.ndarray, bound: np.ndarray) -> np.ndarray:
    gap = np.divide(objective - bound, objective, out=np.zeros_like(bound), where=objective != 0)
    return gap.clip(min=0) + _ROUNDING
