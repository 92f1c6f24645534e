"""What a release promises: the things that users store, their answers, and the public surface.

It uses public names alone. To record a release, run this file with that release installed:

    python tests/released.py tests/saved/COMMIT
"""

import contextlib
import datetime
import decimal
import inspect
import io
import json
import os
import pickle
import shlex
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import reference
import scipy.sparse as sp
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import fastlr
from fastlr import LogisticRegression, Perceptron, TableClassifier, TextClassifier, TextVectorizer
from fastlr.cli.main import cli, main
from fastlr.features import ClassFrequencies, LexiconFeatures

# Arithmetic, so that the rows do not depend on NumPy's random streams.
_CELLS = np.arange(60 * 8).reshape(60, 8)
X = ((_CELLS**2 * 31 + _CELLS * 7) % 101 - 50) / 25 * (_CELLS * 13 % 7 < 4)
y = (X[:, :3] + X[:, 3:6] / 2).argmax(axis=1)
Y = np.c_[y == 0, y < 2, X[:, 7] > 0].astype(int)
FRAME = pd.DataFrame(X).add_prefix("x")
WIDE = sp.csr_matrix(([1.0] * 4, [0, 2_000_000_000] * 2, range(5)), (4, 2_000_000_001))
TABLE = pd.DataFrame(
    {
        "id": np.arange(60) + 1,
        "note": [f"the {('soup', 'goal', 'map')[k]} was number {n % 7}" for n, k in enumerate(y)],
        "shop": [("Oslo", "Köln", None)[(k + (n % 5 == 0)) % 3] for n, k in enumerate(y)],
        "price": [f"{x:.2f}".replace(".", ",") for x in X[:, 0] * 9 + 20],
        "opened": [f"{n % 28 + 1:02}/{k * 4 + n % 2 + 1:02}/2024" for n, k in enumerate(y)],
        "wait": np.array(np.arange(60) % 9 * 700 + y * 2000, "m8[ms]"),
        "slot": [datetime.time(8 + (k + n % 2) % 3, 30) for n, k in enumerate(y)],
        "band": pd.cut(X[:, 1], [-9, -1, 0, 9]),
        "month": pd.PeriodIndex([f"2024-{k + n % 3 + 1:02}" for n, k in enumerate(y)], freq="M"),
        "point": list(X[:, :3]),
    }
)
CODES = pd.DataFrame({"a": np.arange(240) % 3, "b": np.arange(240) // 3 % 3}).map("v{}".format)
LINES = [f"|user u{k} n:{n % 4} |item i{n % 5}" for n, k in enumerate(y)]
INPUTS = {
    "table": TABLE[:5],
    "codes": CODES[:5],
    "lines": LINES[:5],
    "matrix": X[:5],
    "frame": FRAME[:5],
    "wide": WIDE,
    "text": ["the CAFÉ was tasty", "@coach we saw a goal!", "hotels at https://example.org", ""],
}

# The arguments of `fastlr train` for each model that the command makes.
COMMANDS = {
    "command-csv": "rows.csv --label-column tags --label-separator | --ngrams 1",
    "command-text": "rows.jsonl --max-weights 300",
    "command-svmlight": "rows.svm -C 3 --class-weight 1=2",
    "command-perceptron": "rows.svm --solver perceptron",
    "command-table": "table.csv --label-column label --all-columns --ngrams 1",
    "command-vw": "rows.vw",
    "command-tree": "rows.jsonl --multi-class tree --ngrams 1 --target-precision 0.5",
    "command-positive": "rows.jsonl --ngrams 1 --positive food --target-recall 0.5",
    "command-small": "rows.jsonl --max-size 8K",
    "command-online-text": "rows.jsonl --solver online --ngrams 1",
    "command-online-table": "table.csv --solver online --label-column label --all-columns",
    "command-online-svmlight": "rows.svm --solver online",
    "command-online-vw": "rows.vw --solver online",
}
# Commands that train anew, so that only the keys of their output are promised.
REPORTS = ["cv rows.jsonl --folds 2 --json -q", "audit rows.svm --top 1 -q"]
# The flags of each run that is stopped halfway.
CHECKPOINTS = {
    "sdca": "--solver sdca",
    "newton": "--solver newton --l1-ratio 0.5",
    "gd": "--solver gd",
    "sgd": "--solver sgd --average --early-stopping",
}


def write_files():
    texts, labels = reference.labelled_texts(30)
    rows = list(zip(labels, texts, strict=True))
    tagged = "".join(f"{label}{'|happy' * ('good' in text)};{text}\n" for label, text in rows)
    Path("rows.csv").write_text("tags;body\n" + tagged, "utf-8")
    objects = (json.dumps({"label": label, "text": text}) + "\n" for label, text in rows)
    Path("rows.jsonl").write_text("".join(objects))
    pairs = (" ".join(f"{j + 1}:{x:g}" for j, x in enumerate(row) if x) for row in X)
    TABLE.iloc[:, :5].assign(label=y).to_csv("table.csv", sep=";", index=False)
    Path("rows.vw").write_text("".join(map("{} {}\n".format, y + 1, LINES)))
    Path("rows.svm").write_text("".join(f"{k} {row}\n" for k, row in zip(y, pairs, strict=True)))


def half_finished(model, labels=y):
    return model.partial_fit(X[:15], labels[:15]).partial_fit(X[15:30], labels[15:30])


def fitted():
    """name: (estimator, its kind of input)."""
    texts, labels = reference.labelled_texts(30)
    logistic, softmax = LogisticRegression, {"multi_class": "multinomial"}
    days = np.array([datetime.date(2020, 1, day) for day in (1, 2, 3)])
    pairs = pd.Series([("a", 1), ("a", 2), ("b", 1)]).to_numpy()
    one = decimal.Decimal(1)
    decimals = np.array([one, one / 2, one / 4])
    matrices = {
        "two-classes": logistic(2, class_weight={"no": 2.0}).fit(X, np.where(y, "yes", "no")),
        "one-vs-all": logistic("auto").fit(sp.csr_matrix(X, dtype=np.float32), y),
        "softmax": logistic(l1_ratio=0.5, warm_start=True, **softmax).fit(X, y),
        "no-penalty": logistic(np.inf, solver="gd", max_iter=5, tol=0).fit(X, y == 0),
        "multilabel": logistic().fit(X, Y),
        "multilabel-sparse": logistic().fit(X, sp.csr_matrix(Y)),
        "perceptron": Perceptron().fit(X, y),
        "pruned": logistic(max_weights=9).fit(X, y),
        "by-hand": logistic.from_weights(X[:3], [0, 1, 2], list("cab")),
        "numpy-dates": logistic().fit(X, days.astype("datetime64[D]")[y]),
        "python-dates": logistic().fit(X, days[y]),
        "tuples": logistic().fit(X, pairs[y]),
        "decimals": logistic(class_weight={one: 3}).fit(X, decimals[y]),
        "partial": half_finished(logistic()),
        "partial-l1": half_finished(logistic(l1_ratio=0.5), y > 0),
        "partial-averaged": half_finished(logistic(solver="sgd", average=True, **softmax)),
        "partial-perceptron": half_finished(Perceptron()),
        "tree": logistic("auto", multi_class="tree", n_trees=2).fit(X, y),
        "tree-multilabel": logistic(multi_class="tree").fit(X, Y),
        "grid-search": GridSearchCV(logistic(), {"C": [0.1, 10]}, cv=2).fit(X, y),
    }
    cleaning = {"drop_handles": True, "drop_urls": True, "stop_words": ["the"], "stem": "english"}
    words = {
        "text": TextClassifier(),
        "text-cleaned": TextClassifier(TextVectorizer(**cleaning), Perceptron()),
        **{
            f"text-{kind}": TextClassifier(TextVectorizer(ngrams=1, weighting=kind))
            for kind in ("count", "binary", "tfidf", "nb")
        },
        "vectorizer": TextVectorizer(ngrams=1, char_ngrams=(2, 2), min_df=9, norm="balanced"),
        "vectorizer-counts": TextVectorizer(weighting="count", n_features=16),
        "pipeline": make_pipeline(TextVectorizer(), logistic()),
        "pipeline-frequencies": make_pipeline(ClassFrequencies(), logistic()),
        "pipeline-lexicon": make_pipeline(LexiconFeatures(["tasty"], ["goal"]), logistic()),
    }
    words = {name: model.fit(texts, labels) for name, model in words.items()}
    words["text-two-classes"] = TextClassifier().fit(texts, [x == "food" for x in labels])
    several = [[x] + ["happy"] * ("good" in text) for x, text in zip(labels, texts, strict=True)]
    words["text-multilabel"] = TextClassifier(TextVectorizer(ngrams=1)).fit(texts, several)
    single_words = TextVectorizer(ngrams=1, stop_words=["we saw"])
    words["text-abstaining"] = TextClassifier(single_words, None, 0.5).fit(texts, labels)
    words["text-indicators"] = TextClassifier(single_words).fit(texts, Y[:30])
    as_a_tree = logistic("auto", multi_class="tree")
    words["text-tree"] = TextClassifier(single_words, as_a_tree).fit(texts, several)
    online = logistic("auto", solver="online")
    words["text-online"] = TextClassifier(single_words, online).fit(texts, labels)
    words["text-streamed"] = TextClassifier(single_words).partial_fit(texts, labels)
    tables = {
        "table-streamed": TableClassifier({"note": "ignore"}).partial_fit(TABLE, y),
        "table": TableClassifier().fit(TABLE, y),
        "table-two-classes": TableClassifier({"wait": "category"}, None, 0.5).fit(TABLE, y == 0),
        "table-tree": TableClassifier({"note": "ignore"}, as_a_tree).fit(TABLE, y),
    }
    return {
        **{name: (model, "table") for name, model in tables.items()},
        "table-pairs": (TableClassifier().fit(CODES, CODES["a"] == CODES["b"]), "codes"),
        **{name: (model, "matrix") for name, model in matrices.items()},
        **{name: (model, "text") for name, model in words.items()},
        "frame": (logistic().fit(FRAME, y), "frame"),
        "wide": (logistic().fit(WIDE, [0, 1, 0, 1]), "wide"),
    }


def plain(value):
    """As JSON values. What JSON lacks is spelled out, so that its type is compared too."""
    if sp.issparse(value):
        entries = value.tocoo()
        cells = sorted(zip(*(x.tolist() for x in (*entries.coords, entries.data)), strict=True))
        return {"shape": list(value.shape), "sparse": plain(cells)}
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "array": plain(value.tolist())}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, float):
        return float(f"{value:.8g}")
    return value if isinstance(value, str | int | None) else repr(value)


def answers(model, kind):
    """All that a user can ask of it. A model that is half finished is then finished."""
    rows, found = INPUTS[kind], {"type": type(model).__name__}
    own = type(model).__module__.startswith("fastlr")
    attributes = "classes_ coef_ intercept_ gap_ C_ n_iter_ history_ n_features_in_"
    for name in [*attributes.split(), "feature_names_in_", "vectorizer_", "columns_", "held_out_"]:
        if own and hasattr(model, name):
            found[name] = getattr(model, name)
    for name in "predict", "predict_proba", "predict_log_proba", "decision_function", "transform":
        if hasattr(model, name) and not (name.endswith("proba") and "Perceptron" in repr(model)):
            found[name] = getattr(model, name)(rows)
    if own:
        found["parameters"] = model.get_params()
        if "predict_proba" in found:
            found["predict_top_k"] = model.predict_top_k(rows, 2)
    if isinstance(model, TextClassifier | TableClassifier):
        first = rows[:1] if isinstance(model, TableClassifier) else rows[0]
        label, score, probability, shares = model.explain(first)
        found["explain"] = label, score, probability, dict(shares)
        found["top_features"] = model.top_features(2)
    return plain(found)


def finished(model):
    labels = y if len(model.classes_) == 3 else y > 0
    return plain([model.partial_fit(X[30:], labels[30:]).coef_, model.intercept_, model.n_iter_])


def run(line):
    with contextlib.redirect_stdout(io.StringIO()) as out, warnings.catch_warnings():
        main(shlex.split(line))
    return [json.loads(row) for row in out.getvalue().splitlines()]


def command_answers(model, data):
    model = shlex.quote(str(model))
    lines = {
        "info": f"info {model} --json",
        "evaluate": f"evaluate {model} {data} --json -q",
        "predict": f"predict {model} {data} -q",
        "top": f"predict {model} {data} --top 2 -q",
        "explain": f"explain {model} --top 2 --json",
    }
    found = {name: run(line)[:3] for name, line in lines.items()}
    if not data.endswith("svm"):
        row = {"table.csv": TABLE.iloc[0, :5].to_json(), "rows.vw": LINES[0]}.get(data, "soup")
        (why,) = run(f"explain {model} {shlex.quote(row)} --json")
        found["why"] = {**why, "contributions": dict(why["contributions"])}
    return found


def checkpointed(name, folder):
    return f"train rows.svm -o m -q --tol 0 --max-iter 6 --checkpoint {folder} {CHECKPOINTS[name]}"


def _stop_halfway(name, folder):
    replace, calls = Path.replace, iter(range(3))  # epochs

    def until_killed(path, target):
        if target.name == "wave-0.npz" and next(calls, None) is None:
            raise SystemExit
        return replace(path, target)

    Path.replace = until_killed
    with contextlib.suppress(SystemExit):
        run(checkpointed(name, folder))
    Path.replace = replace


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, "" if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def _flags(command):
    described = {}
    for parameter in command.params:
        facts = parameter.to_info_dict()
        for spelling in parameter.opts + parameter.secondary_opts:
            described[spelling] = {
                **{key: facts.get(key) for key in ("required", "nargs", "multiple", "is_flag")},
                "default": facts["default"],
                "type": facts["type"]["param_type"],
                "choices": dict.fromkeys(facts["type"].get("choices", ()), True),
            }
    return described


def surface():
    """Public names with their signatures and defaults, and each command's flags."""
    names = {}
    for module in fastlr, fastlr.features:
        for name in module.__all__:
            thing, title = getattr(module, name), f"{module.__name__}.{name}"
            if name == "DataWarning":
                names[title] = [base.__name__ for base in thing.__bases__]
                continue
            names[title] = _signature(thing)
            for member in dir(thing) if inspect.isclass(thing) else ():
                home = next(base for base in thing.__mro__ if member in vars(base))
                if not member.startswith(("_", "set_")) and home.__module__.startswith("fastlr"):
                    value = getattr(thing, member)
                    names[f"{title}.{member}"] = _signature(value) if callable(value) else []
    return {"names": names, "commands": {name: _flags(c) for name, c in cli.commands.items()}}


def _write_json(path, tree):
    """A line for each entry of the second level, so that a change shows in a diff."""
    groups = (
        f"{json.dumps(name)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in group.items())
        + "\n}"
        for name, group in tree.items()
    )
    path.write_text("{\n" + ",\n".join(groups) + "\n}\n")


def record(folder):
    found = {key: {} for key in ("pickles", "models", "finished", "commands", "checkpoints")}
    for name, (model, kind) in fitted().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model, 4))
        found["pickles"][name] = kind, answers(model, kind)
        if name == "pipeline":
            joblib.dump(model, folder / "pipeline.joblib")
        with contextlib.suppress(
            AttributeError, ValueError
        ):  # no `save`, or labels that it refuses
            model.save(folder / f"{name}.fastlr")
            found["models"][name] = kind, answers(fastlr.load(folder / f"{name}.fastlr"), kind)
        if name.startswith("partial"):
            found["finished"][name] = finished(model)
    (folder / "unfitted.pickle").write_bytes(pickle.dumps(TextClassifier(None, Perceptron()), 4))
    why = fastlr.load(folder / "text-tfidf.fastlr").explain("soup")
    (folder / "explanation.pickle").write_bytes(pickle.dumps(why, 4))
    lists = fastlr.load(folder / "text-indicators.fastlr").predict(INPUTS["text"])
    (folder / "prediction.pickle").write_bytes(pickle.dumps(lists, 4))
    write_files()
    for name, arguments in COMMANDS.items():
        model, data = folder / f"{name}.fastlr", arguments.split()[0]
        run(f"train {arguments} -q -o {model}")
        shutil.copy(data, folder)
        found["commands"][name] = command_answers(model, data)
        kind = {"rows.svm": "matrix", "table.csv": "table", "rows.vw": "lines"}.get(data, "text")
        found["models"][name] = kind, answers(fastlr.load(model), kind)
    found["keys"] = {line: list(run(line)[0]) for line in REPORTS}
    for name in CHECKPOINTS:
        _stop_halfway(name, folder / f"checkpoint-{name}")
        run(checkpointed(name, f"whole-{name}"))
        found["checkpoints"][name] = plain(fastlr.load("m").coef_)
    _write_json(folder / "answers.json", found)
    _write_json(folder / "surface.json", surface())


if __name__ == "__main__":
    (target := Path(sys.argv[1]).resolve()).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record(target)
