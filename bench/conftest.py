"""Every benchmark is a race: fastlr under pytest-benchmark, and a peer in the same run. A race
counts only if both end at equal quality."""

import collections
import compileall
import statistics

import pytest
import workloads
from timing import Timed, best_time

import fastlr

_rows = collections.defaultdict(list)


class Race:
    def __init__(self, benchmark, name):
        self._benchmark, self._name = benchmark, name

    def ours(self, function, rounds=5, warmup_rounds=1):
        self._result = self._benchmark.pedantic(
            function, rounds=rounds, warmup_rounds=warmup_rounds
        )
        self.seconds = self._benchmark.stats.stats.min
        return self._result

    def against(self, measure, target, peer, run, equal, published=None):
        """`run` is the peer's function, or its `Timed` result. `target` is the speed-up wanted.
        `equal(our result, its result)` must hold. `published` is the ratio in the docs.
        Returns its result."""
        seconds, result = run if isinstance(run, Timed) else best_time(run)
        assert equal(self._result, result), f"fastlr and {peer} did not end at equal quality"
        text = f"{self.seconds:.3g} s against {seconds:.3g} s for {peer}"
        self.note(measure, text, seconds / self.seconds, target, published)
        return result

    def lost(self, measure, peer, timed, figures):
        """The peer ended at a better quality, so fastlr gets no ratio, whatever its time."""
        times = f"{self.seconds:.3g} s against {timed.seconds:.3g} s for {peer}"
        self.note(f"{measure}, lost", f"{times}; {figures}")
        pytest.xfail(figures)

    def note(self, measure, text, ratio=None, target=None, published=None):
        self._benchmark.extra_info[measure] = {"figures": text, "ratio": ratio}
        name = self._name
        if any(name == x or name.startswith(f"{x}-") for x in workloads.STAND_INS):
            name, published = f"{name} (generated stand-in)", None
        elif "rcv1-shaped" in name:
            name += " (generated)"
        _rows[measure, target].append((name, text, ratio, published))


@pytest.fixture(scope="session", autouse=True)
def _bytecode():
    """As pip makes it for the peers. Under PYTHONDONTWRITEBYTECODE a checkout never gets any."""
    compileall.compile_dir(fastlr.__path__[0], quiet=1)


@pytest.fixture
def race(benchmark, request):
    return Race(benchmark, request.node.name.partition("[")[2].rstrip("]"))


def pytest_terminal_summary(terminalreporter, config):
    """A quick run has only some of the rows that a target is for, so it shows no targets."""
    is_quick = config.option.markexpr == "quick"
    for (measure, target), rows in _rows.items():
        ratios = [ratio for _, _, ratio, _ in rows if ratio is not None]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            measure += f": geometric mean {mean:.2f}x"
            if target and not is_quick:
                met = mean >= target and min(ratios) >= min(target, 1) * (target >= 1)
                measure += f", target {target:.3g}x, {'met' if met else 'MISSED'}"
        terminalreporter.section(measure, "-")
        for name, text, ratio, published in rows:
            measured = f"{ratio:.2f}x" if ratio else ""
            beside = f"(published {published:g}x)" if published else ""
            terminalreporter.line(f"{name:36}{measured:>9} {beside:18} {text}")
