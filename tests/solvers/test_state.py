import numpy as np
import pytest
import reference

from fastlr import LogisticRegression
from fastlr.solve.sdca import Sdca
from fastlr.training import waves


@pytest.fixture
def runs(monkeypatch):
    runs, to_the_end = [], waves.SolverRun.to_the_end
    monkeypatch.setattr(
        waves.SolverRun, "to_the_end", lambda *a: runs.append(a[0]) or to_the_end(*a)
    )
    return runs


@pytest.mark.parametrize("solver", waves.SOLVERS)
def test_a_solver_declares_every_array_that_it_keeps(solver, runs):
    model = LogisticRegression(solver=solver, tol=0, max_iter=3, early_stopping=True)
    model.fit(*reference.problem())
    for holder in runs[0].solver, runs[0].stopping:
        arrays = {name for name, value in vars(holder).items() if isinstance(value, np.ndarray)}
        assert arrays == set(holder.STATE.values())


@pytest.mark.parametrize(("classes", "multi_class"), [(2, "ovr"), (18, "ovr"), (18, "multinomial")])
def test_the_duals_give_the_weights_again(classes, multi_class, runs, monkeypatch):
    X, y = reference.text_like(400, 300, classes)
    model = LogisticRegression(3, solver="sdca", multi_class=multi_class, tol=0, max_iter=3)
    model.fit(X, y, 1 + np.arange(400) % 3)
    solver = runs[0].solver
    again = Sdca(solver.problem)
    monkeypatch.setattr(again, "_visit_new_rows", lambda: None)
    again.continue_from(solver.lighter_state())
    assert np.abs(solver.weights[:, :-1]).max() > 1
    np.testing.assert_allclose(again.weights, solver.weights, atol=1e-4)
