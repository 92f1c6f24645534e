"""Draws docs/convergence.png: distance from the optimum against time, for each peer at its
best scaling of the intercept."""

import functools
from pathlib import Path

import peers
import tuning
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from peers import Setting
from problems import CLOSE_ENOUGH, Task
from timing import best_time

PEERS = [
    "scikit-learn liblinear dual",
    "LIBLINEAR -s 0",
    "Snap ML dual",
    "scikit-learn lbfgs",
    "scikit-learn saga",
]
EFFORTS = 1, 2, 3, 4, 6, 8, 10, 13, 17, 22, 30, 40
FLOOR = 1e-6


def curve(task, fit, patience):
    points = []
    for effort in EFFORTS:
        seconds, model = best_time(functools.partial(fit, effort))
        points.append((seconds, max(task.distance(*model), FLOOR / 10)))
        if points[-1][1] < FLOOR or seconds > patience:
            break
    return zip(*points, strict=True)


def best_scaling(task, name):
    scalings = peers.PEERS[name].scalings
    attempt = functools.partial(tuning.attempt_optimum, task)
    found = tuning.sweep([name], attempt, patience=2) if len(scalings) > 1 else []
    return found[0][1].scaling if found else scalings[0]


def draw(axes, task, patience):
    def ours(epochs):
        model = task.fastlr(tol=0, max_iter=epochs)
        return model.coef_, model.intercept_

    label = "fastlr, proof included"
    axes.loglog(*curve(task, ours, patience), "o-", color="black", lw=2.5, label=label)
    for name in filter(peers.is_installed, PEERS):
        setting = functools.partial(Setting, name, best_scaling(task, name))
        points = curve(task, lambda effort, at=setting: peers.run(task, at(effort)), patience)
        axes.loglog(*points, ".-", label=name)
    axes.axhline(CLOSE_ENOUGH, color="grey", ls=":")
    axes.xaxis.set_minor_formatter(NullFormatter())
    classes = max(len(task.positives), 2)
    axes.set(
        title=f"{task.workload}, {classes} classes, C={task.C:g}", xlabel="seconds", ylim=(FLOOR, 3)
    )


if __name__ == "__main__":
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    draw(left, Task("imdb", 10), patience=0.8)
    draw(right, Task("20news", 10), patience=1.5)
    left.set_ylabel("relative distance from the optimum")
    figure.legend(
        *left.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(Path(__file__).parents[1] / "docs" / "convergence.png", dpi=100)
