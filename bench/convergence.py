"""Draws docs/convergence.png: distance from the optimum against time, for each peer."""

from pathlib import Path

import peers
from matplotlib.figure import Figure
from peers import Task
from timing import best_time

PEERS = [
    "scikit-learn liblinear dual",
    "liblinear -s 0",
    "snapml dual",
    "scikit-learn lbfgs",
    "scikit-learn saga",
]
EFFORTS = 1, 2, 3, 5, 8, 12, 18, 27, 40
FLOOR = 1e-6


def curve(task, optimum, fit, patience):
    points = []
    for effort in EFFORTS:
        seconds, model = best_time(lambda effort=effort: fit(effort))
        points.append((seconds, max(task.objective(*model) / optimum - 1, FLOOR / 10)))
        if points[-1][1] < FLOOR or seconds > patience:
            break
    return zip(*points, strict=True)


def draw(axes, task, patience):
    def ours(epochs):
        model = task.fastlr(tol=0, max_iter=epochs)
        return model.coef_, model.intercept_

    optimum = task.optimum()
    axes.loglog(
        *curve(task, optimum, ours, patience),
        "o-",
        color="black",
        lw=2.5,
        label="fastlr, proof included",
    )
    for name in (name for name in PEERS if name in peers.contenders(task)):
        points = curve(
            task, optimum, lambda effort, name=name: peers.run(task, name, effort), patience
        )
        axes.loglog(*points, ".-", label=name)
    axes.axhline(peers.CLOSE_ENOUGH, color="grey", ls=":")
    classes = max(len(task.positives), 2)
    axes.set(
        title=f"{task.workload}, {classes} classes, C={task.C:g}", xlabel="seconds", ylim=(FLOOR, 3)
    )


if __name__ == "__main__":
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    draw(left, Task("imdb", 10), patience=0.8)
    draw(right, Task("banking77", 10), patience=0.8)
    left.set_ylabel("relative distance from the optimum")
    figure.legend(
        *left.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(Path(__file__).parents[1] / "docs" / "convergence.png", dpi=100)
