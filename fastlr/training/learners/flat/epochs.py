"""One wave of classes from start to finish: which solver runs, and when it stops."""

import time
from collections.abc import Callable

import numpy as np

from fastlr.data.dataset import LocalDataset
from fastlr.errors import InputError
from fastlr.solvers.direct import direct_cost, newton_for
from fastlr.solvers.gd import GradientDescent
from fastlr.solvers.hessian import gram_cost
from fastlr.solvers.newton import Newton
from fastlr.solvers.problem import Problem
from fastlr.solvers.sdca import Sdca
from fastlr.solvers.sgd import Sgd
from fastlr.solvers.solver import Solver, State, Stateful, stored_as
from fastlr.training.progress import Epoch

SOLVERS: dict[str, type[Solver]] = {s.name: s for s in (Sdca, Newton, Sgd, GradientDescent)}

_CHEAP_GRAM = 8.0  # passes: about what SDCA needs for a whole fit


def solver_name(problem: Problem, *, warm: bool) -> str:
    options, summary, wave = problem.options, problem.summary, problem.wave
    local = isinstance(problem.data, LocalDataset)
    if options.solver != "auto":
        if SOLVERS[options.solver].per_example and not local:
            raise InputError(
                f"solver {options.solver!r} runs on one machine; "
                "'auto', 'newton' and 'gd' run on a cluster"
            )
        return options.solver
    duals = summary.rows * wave.blocks * wave.width * 4
    if (
        warm
        or not local
        or options.l2 != 1
        or not options.shuffle
        or duals > problem.data.memory / 2
    ):
        return "newton"
    cost = gram_cost(wave.count, problem.n_features + 1, summary.nonzeros, summary.pairs)
    stiffness = options.cost * summary.weighted_norms / summary.rows  # SDCA's epochs grow with it
    return "newton" if cost <= _CHEAP_GRAM or direct_cost(problem) <= stiffness else "sdca"


def new_solver(problem: Problem, start: np.ndarray | None, earlier: State | None) -> Solver:
    """`start` is weights to begin from; `earlier` is SDCA's state at a smaller C."""
    name = solver_name(problem, warm=start is not None and earlier is None)
    if name == "newton":
        return newton_for(problem, start)
    if name != "sdca":
        return SOLVERS[name](problem, start)  # type: ignore[arg-type]
    solver = Sdca(problem)
    if earlier is not None:
        solver.continue_from(earlier)
    return solver


class EarlyStopping(Stateful):
    """Keeps each problem's best epoch on held-out rows, and ends it when none better comes."""

    STATE = stored_as("weights", "loss", "waited")

    def __init__(self, held_out: Problem) -> None:
        self._held_out = held_out
        self.weights = held_out.wave.new_weights(held_out.n_features, held_out.dtype)
        self.loss = held_out.wave.spread(np.inf)
        self.waited = np.zeros(self.loss.shape, int)

    def update(self, solver: Solver, ran: np.ndarray) -> None:
        problem, options = self._held_out, self._held_out.options
        weights = solver.current_weights()
        loss = problem.wave.per_problem(problem.fun(weights, ran)) / problem.total_cost
        ran = ran & (self.waited < options.n_iter_no_change)
        np.copyto(self.weights, weights, where=(ran & (loss < self.loss))[:, None])
        self.waited = np.where(ran & (loss < self.loss - options.tol), 0, self.waited + 1)
        np.minimum(self.loss, loss, out=self.loss, where=ran)
        solver.done |= self.waited >= options.n_iter_no_change


class Run:
    """A solver, and all that must be saved with it to go on after a kill."""

    def __init__(self, solver: Solver, stopping: EarlyStopping | None) -> None:
        self.solver = solver
        self.first_solver = solver.name
        self.stopping = stopping
        self.epochs: list[Epoch] = []

    def to_the_end(self, after_epoch: Callable[["Run"], None]) -> np.ndarray:
        """Returns the final weights."""
        problem = self.solver.problem
        while len(self.epochs) < problem.options.max_iter and not self.solver.done.all():
            if self.solver.is_stuck:
                if not isinstance(self.solver, Sdca):
                    break
                self.solver = newton_for(problem, self.solver.weights)
            self._epoch()
            after_epoch(self)
        if self.stopping is None:
            return self.solver.finish()
        self.solver.bound[...] = np.nan
        return self.stopping.weights

    def _epoch(self) -> None:
        solver, problem = self.solver, self.solver.problem
        started, ran = time.perf_counter(), ~solver.done
        solver.step(len(self.epochs))
        if self.stopping is not None:
            self.stopping.update(solver, ran)
        objectives = solver.objective[problem.live]
        loss = (objectives[:1] if problem.wave.softmax else objectives).sum() / problem.total_cost
        gap = solver.estimated_gap[problem.live].max(initial=0)
        share, tol = (len(self.epochs) + 1) / problem.options.max_iter, problem.options.tol
        if 0 < tol < 1 and gap > 0:  # the gap falls by about the same factor each epoch
            share = min(max(share, np.log(gap) / np.log(tol)), 1)
        self.epochs.append(
            Epoch(float(loss), float(gap), time.perf_counter() - started, float(share))
        )

    def _holders(self) -> dict[str, Stateful]:
        return {"solver": self.solver} | ({"stopping": self.stopping} if self.stopping else {})

    def state(self) -> State:
        state = {"name": np.array(self.solver.name), "epochs": np.array(self.epochs)}
        for prefix, holder in self._holders().items():
            state.update({f"{prefix}.{name}": array for name, array in holder.state().items()})
        return state

    def restore(self, state: State) -> None:
        if (name := str(state["name"])) != self.solver.name:
            self.solver = (Sdca if name == "sdca" else newton_for)(self.solver.problem)
        self.epochs = [Epoch(*row) for row in state["epochs"].tolist()]
        for prefix, holder in self._holders().items():
            holder.restore({name: state[f"{prefix}.{name}"] for name in holder.STATE})
