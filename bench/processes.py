"""Whole processes, with their time and peak memory."""

import json
import os
import subprocess
import sys

FASTLR = [sys.executable, "-m", "fastlr"]

# A child inherits its parent's peak, so a small go-between starts it.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def output(*arguments, **environment):
    command = list(map(str, arguments))
    return subprocess.check_output(command, env={**os.environ, **environment}, text=True)


def train(*arguments):
    """Returns the peak resident memory in MiB."""
    return float(output(sys.executable, "-S", "-c", _MEASURE, *FASTLR, "train", "-q", *arguments))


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
