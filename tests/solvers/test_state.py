import numpy as np
import pytest
import reference

from fastlr import LogisticRegression
from fastlr.training import waves


@pytest.mark.parametrize("solver", waves.SOLVERS)
def test_a_solver_declares_every_array_that_it_keeps(solver, monkeypatch):
    runs, to_the_end = [], waves.SolverRun.to_the_end
    monkeypatch.setattr(
        waves.SolverRun, "to_the_end", lambda *a: runs.append(a[0]) or to_the_end(*a)
    )
    model = LogisticRegression(solver=solver, tol=0, max_iter=3, early_stopping=True)
    model.fit(*reference.problem())
    for holder in runs[0].solver, runs[0].stopping:
        arrays = {name for name, value in vars(holder).items() if isinstance(value, np.ndarray)}
        assert arrays == set(holder.STATE.values())
