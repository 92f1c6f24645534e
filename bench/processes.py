"""Whole processes, with their time and peak memory."""

import importlib.util
import json
import os
import resource
import subprocess
import sys

import numpy as np
import pytest

FASTLR = [sys.executable, "-m", "fastlr"]
needs_vowpal_wabbit = pytest.mark.skipif(
    importlib.util.find_spec("vowpalwabbit") is None, reason="vowpalwabbit is not installed"
)

# A child inherits its parent's peak, so a small go-between starts it. That also adds up the sizes
# of the child's files that have no name, and the memory of any workers that it forks.
_MEASURE = """
import os, resource, subprocess, sys, threading, time
child, cache, together = subprocess.Popen(sys.argv[1:]), 0, 0
def share(pid):
    return int(open(f"/proc/{pid}/smaps_rollup").read().split("Pss:")[1].split()[0])
def watch():
    global cache, together
    while not time.sleep(0.2):
        try:
            files = [os.stat(entry) for entry in os.scandir(f"/proc/{child.pid}/fd")]
            cache = max(cache, sum(file.st_size for file in files if not file.st_nlink))
            if workers := open(f"/proc/{child.pid}/task/{child.pid}/children").read().split():
                together = max(together, sum(map(share, [child.pid, *workers])))
        except (OSError, IndexError):
            pass
threading.Thread(target=watch, daemon=True).start()
child.wait()
print(max(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, together) / 1024, cache)
sys.exit(child.returncode)
"""


def output(*arguments, **environment):
    command = list(map(str, arguments))
    return subprocess.check_output(command, env={**os.environ, **environment}, text=True)


def measured(*arguments):
    """Run fastlr. Returns what it prints, its peak memory in MiB, and the bytes of its cache."""
    found = output(sys.executable, "-S", "-c", _MEASURE, *FASTLR, *arguments)
    printed, _, figures = found.rstrip().rpartition("\n")
    return printed, *map(float, figures.split())


def cpu_seconds(*arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output(*FASTLR, *arguments)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def peak_and_cache(*arguments):
    return measured("train", "-q", *arguments)[1:]


def train(*arguments):
    return peak_and_cache(*arguments)[0]


def report(command, *arguments):
    return json.loads(output(*FASTLR, command, "--json", *arguments))


def calibrated_loss(race, model, held_out):
    """The log loss of a model that must have been calibrated."""
    scale = report("info", model)["calibration"]["scale"]
    assert scale != 1
    found = report("evaluate", model, held_out)
    figures = f"error {found['calibration_error']:.4f}, scale {scale:.3f}"
    race.note("calibration of a large run (target 0.03)", figures)
    return found["log_loss"]


def vowpal_wabbit(flags):
    program = "import sys, vowpalwabbit; vowpalwabbit.Workspace(sys.argv[1]).finish()"
    output(sys.executable, "-c", program, f"--quiet --loss_function logistic {flags}")


def vowpal_wabbits_loss(model, held_out):
    vowpal_wabbit(f"-t -i {model} -d {held_out} -p {model}.scores")
    signs = np.loadtxt(held_out, usecols=0, comments="|")
    return np.logaddexp(0, -signs * np.loadtxt(f"{model}.scores")).mean()
