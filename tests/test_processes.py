"""Threads, fork, signals, pipes and the cache of compiled kernels."""

import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import reference

import fastlr
from fastlr import LogisticRegression
from fastlr.runtime import jit, memory, tasks

COMMAND = [sys.executable, "-m", "fastlr"]


def python(script, cwd=Path(__file__).parent, **environment):
    arguments = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(
        arguments,
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize(
    ("classes", "settings"),
    [
        (2, {}),
        (40, {}),
        (40, {"solver": "sgd", "tol": 0, "max_iter": 3}),
        (2, {"l1_ratio": 1}),
        (3, {"multi_class": "multinomial"}),
    ],
)
def test_the_thread_count_changes_no_bit(classes, settings):
    X, y = reference.text_like(12_000, classes=classes)
    one, every = (LogisticRegression(n_jobs=n_jobs, **settings).fit(X, y) for n_jobs in (1, None))
    np.testing.assert_array_equal(one.coef_, every.coef_)
    np.testing.assert_array_equal(one.gap_, every.gap_)


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_threads_and_fork(layer):
    script = """
        import multiprocessing, reference
        from concurrent.futures import ThreadPoolExecutor
        from fastlr import LogisticRegression
        X, y = reference.text_like(classes=20)
        def fit(_):
            return LogisticRegression().fit(X, y).coef_.tobytes()
        with ThreadPoolExecutor(4) as threads:
            results = set(threads.map(fit, range(8)))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(len(results | set(pool.map(fit, range(2)))))
    """
    assert python(script, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="4") == "1"


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows").write_text("1 1:1\n0 2:1\n" * 20_000)
    return tmp_path / "rows"


def test_what_the_command_imports(rows):
    script = f"""
        import sys
        from fastlr.cli.main import main
        main(["--help"])
        light = "numpy" not in sys.modules
        main(["train", "{rows}", "-o", "{rows}.m"])
        main(["evaluate", "{rows}.m", "{rows}"])
        arrow = "pyarrow" in sys.modules
        main(["train", "saved/7b2e3e3/rows.jsonl", "-o", "{rows}.m"])
        print(light, arrow, {{"sklearn", "pandas"}} & set(sys.modules))
    """
    assert python(script).endswith("True False set()")


def test_cached_kernels_load_without_numbas_own_library(rows):
    script = f"""
        import sys
        from fastlr.cli.main import main
        main(["train", "saved/7b2e3e3/rows.jsonl", "-o", "{rows}.m"])
        main(["predict", "{rows}.m", "saved/7b2e3e3/rows.jsonl"])
        print("numba.np.arraymath" in sys.modules)
    """
    assert python(script).endswith("False") or python(script).endswith("False")  # once compiled


def test_a_model_is_described_without_numba():
    script = """
        import sys
        sys.modules.update(numba=None, pyarrow=None, sklearn=None)
        import fastlr.parts.batch, fastlr.parts.records, fastlr.settings.plan
        from fastlr.cli.main import main
        main(["explain", "saved/v1-text.fastlr"])
        main(["info", "saved/v1-text.fastlr", "--json"])
    """
    assert '"classes": ["food", "sport", "travel"]' in python(script)


def test_a_closed_pipe_leaves_no_traceback(rows, command):
    command("train", rows, "-o", "m")
    with subprocess.Popen(
        [*COMMAND, "predict", "m", rows, "-q"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert b"label" in process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_ctrl_c(rows):
    arguments = [
        *COMMAND,
        "train",
        rows,
        "-o",
        f"{rows}.m",
        "--solver",
        "sgd",
        "--tol",
        "0",
        "--max-iter",
        "99999999",
    ]
    with subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while "read as" not in (line := process.stderr.readline()):
            assert line
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(60) == 130
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


def test_the_cache_is_keyed_on_all_that_kernels_import():
    package = Path(fastlr.__file__).parent
    keyed = jit._sources(package)
    for source in package.rglob("*.py"):
        text = source.read_text("utf-8")
        if re.search(r"^@(kernel|helper|subroutine|Tasks|intrinsic)$", text, re.MULTILINE):
            imported = re.findall(r"^from fastlr\.(\S+)", text, re.MULTILINE)
            paths = [package.joinpath(*x.split(".")).with_suffix(".py") for x in imported]
            paths = [x for x in paths if x.exists() and x.name != "errors.py"]
            assert all(path.read_bytes() in keyed for path in [source, *paths]), source


def test_the_cache_is_never_stale_and_never_fatal(tmp_path):
    package = tmp_path / "fastlr"
    shutil.copytree(
        Path(fastlr.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    script = """
        import numpy as np
        from fastlr.solve.dense_kernel import lane_dots
        out = np.zeros(1)
        lane_dots(np.full((1, 1), 2.0), np.full((1, 1), 3.0), np.arange(1), 1, out)
        print(out[0], len(lane_dots.stats.cache_hits))
    """

    def run(folder="cache"):
        places = dict.fromkeys(
            ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), str(tmp_path / folder)
        )
        return python(script, tmp_path, PYTHONDONTWRITEBYTECODE="1", **places)

    assert [run(), run()] == ["6.0 0", "6.0 1"]
    (cached,) = tmp_path.rglob("*.kernel")
    cached.write_bytes(cached.read_bytes()[:100])
    assert run() == "6.0 0"
    callee = package / "kernels" / "simd.py"
    callee.write_text(
        callee.read_text("utf-8").replace(".get(_name, _name)", '.get(_name, "add")'), "utf-8"
    )
    assert run() == "5.0 0"
    for blocked in tmp_path / "file", package / "solve" / "__pycache__":
        blocked.touch()  # a file where a folder should be stops even root
    assert run("file") == "5.0 0"


def test_a_child_that_imports_fastlr_after_other_numba_code_ran_in_parallel():
    script = """
        import os, numba
        numba.vectorize(["f8(f8)"], target="parallel")(lambda x: x)([1.0] * 9999)
        if os.fork() == 0:
            import fastlr, reference
            fastlr.LogisticRegression().fit(*reference.text_like(classes=40))
            os._exit(0)
        print(os.wait()[1])
    """
    assert python(script, NUMBA_NUM_THREADS="2") == "0"


def test_the_cache_key_follows_the_sources_in_a_zip_file(tmp_path):
    archive = shutil.make_archive(tmp_path / "a", "zip", Path(fastlr.__file__).parents[1], "fastlr")
    script = "from fastlr.runtime import jit; print(jit.SOURCES, '.zip' in jit.__file__)"
    assert python(script, tmp_path, PYTHONPATH=archive) == f"{jit.SOURCES} True"


def test_the_limit_of_a_parent_control_group_counts(tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    for name, text in {"own": "0::/a/b", "a/memory.max": "4000", "a/b/memory.max": "max"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory._machine_limit.__wrapped__() == 4000 / 2


@pytest.mark.parametrize(
    ("contents", "cores"),
    [
        ({"own": "0::/a", "cpu.max": "50000 100000", "a/cpu.max": "max 100000"}, 1),
        (
            {"own": "4:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": "25", "cpu/cpu.cfs_period_us": "10"},
            3,
        ),
        ({"own": "4:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, 64),
    ],
)
def test_threads_stay_within_a_cpu_quota(contents, cores, tmp_path, monkeypatch):
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(tasks, "cpu_quota", memory.cpu_quota.__wrapped__)
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 64)
    assert tasks.thread_count(None) == tasks.thread_count(-1) == cores
