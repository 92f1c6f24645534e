import gc
import json
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from fastlr.cli.main import main

# Test workers, and the processes that they start, share the cores. A thread that spins while it
# waits takes them from those that have work.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

DATA = Path(os.environ.get("FASTLR_DATA", Path(__file__).parents[2] / "shared" / "data"))

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=20_000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_collection_modifyitems(items):
    """The tests on a cluster come last and share one, since each new worker loads all kernels. The
    solvers' come first, so that two processes do not both start by compiling the text kernels."""

    def is_on_a_cluster(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return "client" in item.fixturenames or parameters.get("elsewhere") == "cluster"

    items.sort(key=lambda item: (is_on_a_cluster(item), item.path.parent.name != "solvers"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that was imported
    gc.set_threshold(100_000)


@pytest.fixture
def real_file():
    def find(name):
        if not (path := DATA / "files" / name).exists():
            pytest.skip(f"{name} is not under FASTLR_DATA")
        return path

    return find


@pytest.fixture(params=["python", "scanner"])
def either_parser(request, monkeypatch):
    """Small blocks would never reach a scanner."""
    monkeypatch.setattr("fastlr.read.chunks.SMALL", 1 << 40 if request.param == "python" else 0)


@pytest.fixture(autouse=True)
def _few_pieces(monkeypatch):
    """The tests' tiny budgets would have the cache read a kilobyte at a time."""
    monkeypatch.setattr("fastlr.data.dataset._PIECES_A_MIXED_PART", 8)


@pytest.fixture
def one_fold(monkeypatch):
    """For tests that are not about the choice of C, or the estimate."""
    monkeypatch.setattr("fastlr.training.splits._MOST_FOLDS", 1)


@pytest.fixture
def large(monkeypatch):
    """A few thousand rows are then large data."""
    limits = {"SMALL_ROWS": 4000, "SMALL_BYTES": 1 << 17, "SAMPLED_ROWS": 2000}
    for name, limit in (limits | {"SAMPLED_BYTES": 1 << 20, "SAMPLED_PIECE": 1 << 10}).items():
        monkeypatch.setattr(f"fastlr.settings.limits.{name}", limit)
    monkeypatch.setattr("fastlr.data.dataset._SMALLEST_BLOCK", 1 << 15)
    monkeypatch.setattr("fastlr.data.dataset._PIECE_BYTES_A_COLUMN", 1 << 8)
    monkeypatch.setattr("fastlr.training.large.PACKED_FEATURES", 1 << 18)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `fastlr` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fastlr.runtime.jit.on_first_compilation", lambda notify: None)

    def run(*arguments):
        status, streams = 0, (sys.stdout, sys.stderr)
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            try:
                main(list(map(str, arguments)))
            except SystemExit as stop:
                status = stop.code
        sys.stdout, sys.stderr = streams
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def shared_client():
    import distributed

    settings = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(shared_client):
    shared_client.wait_for_workers(2)  # an earlier test may have killed one
    return shared_client


@pytest.fixture(params=["disk", "cluster"])
def elsewhere(request):
    return (
        {"memory": "1M"}
        if request.param == "disk"
        else {"client": request.getfixturevalue("client")}
    )


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    from encoders import write_encoder

    write_encoder(path := tmp_path_factory.mktemp("encoder"))
    return path
