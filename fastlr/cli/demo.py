"""`fastlr demo`: a generated sparse corpus for speed, and the standard library's docstrings."""

import ast
import sysconfig
import time
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from fastlr.cli.console import announce_compilation
from fastlr.cli.describe import readable
from fastlr.data.corpus import Corpus, number_classes
from fastlr.data.dataset import in_memory
from fastlr.data.validation import validated
from fastlr.featurise.featuriser import Matrix
from fastlr.featurise.ngrams import Ngrams
from fastlr.model.answers import best_classes
from fastlr.model.explain import explain
from fastlr.parts.labels import Labels
from fastlr.parts.records import Records
from fastlr.runtime.tasks import thread_count
from fastlr.settings.plan import make_plan
from fastlr.train import train
from fastlr.training.callbacks import Callbacks

_ROWS, _COLUMNS, _WORDS_A_ROW = 125_000, 50_000, 60
_PACKAGES = "asyncio email http importlib logging multiprocessing unittest urllib xml"
_QUESTION = "Decode the header of a MIME message with the given charset."


def _generated(rng: np.random.Generator) -> None:
    words = (_COLUMNS ** rng.random(_ROWS * _WORDS_A_ROW)).astype(np.int32) - 1
    values = (np.log(words + 2) / np.sqrt(40 * _WORDS_A_ROW)).astype(np.float32)
    X = sp.csr_array((values, words, np.arange(_ROWS + 1) * _WORDS_A_ROW), (_ROWS, _COLUMNS))
    X.sum_duplicates()
    scores = X @ rng.standard_normal(_COLUMNS)
    y = (scores > np.median(scores)).astype(np.int32)
    split, threads = _ROWS * 4 // 5, thread_count(None)
    training, testing = X[:split], X[split:]
    for _ in range(2):  # the first run loads or compiles the kernels
        started = time.perf_counter()
        batch = validated(training, threads, training=True).with_targets(
            Labels(y[:split], range(2)), None
        )
        corpus = Corpus(in_memory([batch], threads), np.arange(2), multilabel=False)
        model = train(corpus, Matrix(_COLUMNS, np.float32), make_plan({}), Callbacks())
        seconds = time.perf_counter() - started
    epochs = model.report.epochs
    accuracy = np.mean(
        best_classes(model, validated(testing, threads, training=False)) == y[split:]
    )
    print(f"A generated corpus: {split:,} rows, {_COLUMNS:,} features, 2 classes")
    print(f"  {epochs} epochs in {seconds:.2f} s: {split * epochs / seconds:,.0f} rows a second")
    print(f"  proven to be within {model.report.gap:.1e} of the optimum")
    print(f"  held-out accuracy {accuracy:.1%}\n", flush=True)


def _docstrings() -> dict[str, str]:
    """Return each docstring's package. The files are parsed, not imported."""
    found = {}
    for package in _PACKAGES.split():
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            if {"test", "tests"} & set(path.parts[-4:]):
                continue
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(
                    node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
                ):
                    found[ast.get_docstring(node) or ""] = package
    return {text: package for text, package in found.items() if text}


def _real(rng: np.random.Generator) -> None:
    rows = list(_docstrings().items())
    if not rows:
        print("This Python lacks the source of its standard library, so it has no docstrings.")
        return
    texts, labels = zip(*(rows[k] for k in rng.permutation(len(rows))), strict=True)
    split, started = len(rows) * 4 // 5, time.perf_counter()
    data = in_memory([Records.of(texts[:split], Labels.of(labels[:split]))], thread_count(None))
    corpus = number_classes(data, data.label_counts(), lists=False)
    model = train(corpus, Ngrams(), make_plan({}), Callbacks())
    seconds = time.perf_counter() - started
    predicted = model.classes[
        best_classes(model, model.featuriser.transform(Records.of(texts[split:])))
    ]
    print(f"Python's standard library: {split:,} docstrings from {len(model.classes)} packages")
    print(f"  chose its features and C={model.report.C:g}, and trained, in {seconds:.1f} s")
    print(f"  held-out accuracy {np.mean(predicted == labels[split:]):.1%}\n")
    print(f'Which package would say "{_QUESTION}"?')
    print(readable(explain(model, Records.of([_QUESTION])), 6, model))


def run() -> None:
    announce_compilation()
    rng = np.random.default_rng(0)
    _generated(rng)
    _real(rng)
