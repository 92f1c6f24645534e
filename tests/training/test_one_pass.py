"""`train --solver online` and `update`."""

import gzip
import io
import json
import sys
import zipfile
from pathlib import Path

import files
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import released
from files import as_rows, by_label

import fastlr
from fastlr.runtime import archive

ONLINE = "--solver", "online"
ROWS = 12_000


def as_numbers(row):
    indices = sorted({int(word[1:]) + 1 for word in row["text"].split()})
    return row["label"][1:], " ".join(f"{k}:1" for k in indices)


def write(path, rows):
    lines = {
        ".txt": lambda row: "__label__{label} {text}".format(**row),
        ".vw": lambda row: f"{int(row['label'][1:]) + 1} |words {row['text']}",
        ".svm": lambda row: " ".join(as_numbers(row)),
    }
    suffix = Path(path).suffix
    if suffix in lines:
        return files.put(path, "".join(lines[suffix](row) + "\n" for row in rows))
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=len(rows) // 24)
        return path
    return files.write(path, rows)


@pytest.fixture
def piped(monkeypatch):
    return lambda content: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def trained(command, *data, name="m"):
    result = command("train", *data, "-o", name, *ONLINE)
    assert result.status == 0, result.err
    return result.err


def accuracy(command, suffix="jsonl", name="m", classes=3):
    held = write(f"held.{suffix}", as_rows(3000, classes, seed=99))
    return command("evaluate", name, held, "--json").json["accuracy"]


def facts(command, name="m"):
    return command("info", name, "--json").json


def weights(name):
    with zipfile.ZipFile(name) as saved:
        return {key: saved.read(key) for key in saved.namelist() if key.endswith(".npy")}


def as_good_as_shuffled(command, suffix="jsonl"):
    trained(command, write(f"shuffled.{suffix}", as_rows(ROWS)), name="shuffled")
    found, best = (accuracy(command, suffix, name) for name in ("m", "shuffled"))
    return found > best - 0.015 > 0.7 and facts(command)["rows"] == ROWS


@pytest.mark.parametrize("suffix", ["csv", "txt", "vw", "svm", "parquet"])
def test_a_sorted_file_is_read_in_pieces(command, large, monkeypatch, suffix):
    monkeypatch.setattr("fastlr.settings.limits.SAMPLED_ROWS", 6000)
    said = trained(command, write(f"rows.{suffix}", by_label(as_rows(ROWS))))
    assert "warning" not in said and "one pass" in said
    assert as_good_as_shuffled(command, suffix)
    found = accuracy(command, suffix)
    assert facts(command)["held_out"]["accuracy"] == pytest.approx(found, abs=0.04)


def test_sorted_rows_of_several_lines(command, large):
    rows = [row | {"text": row["text"].replace(" ", "\n", 2)} for row in as_rows(ROWS)]
    assert "warning" not in trained(command, write("rows.csv", by_label(rows)))
    assert as_good_as_shuffled(command, "csv")


def test_a_compressed_file_for_each_class(command, large):
    rows = as_rows(ROWS)
    for name in "c0", "c1", "c2":
        plain = Path(write("one.jsonl", [row for row in rows if row["label"] == name]))
        files.put(f"all/{name}.jsonl.gz", gzip.compress(plain.read_bytes()))
    assert "warning" not in trained(command, *sorted(Path("all").iterdir()))
    assert as_good_as_shuffled(command)


def test_a_folder_for_each_class(command, large):
    for k, row in enumerate(as_rows(1500)):
        files.put(f"all/{row['label']}/{k}.txt", row["text"])
    assert "warning" not in trained(command, "all")
    assert accuracy(command) > 0.7
    assert "learnt 1,500 more rows" in command("update", "m", "all", "-o", "m").err


@pytest.mark.parametrize("flags", [[], ["--memory", "1M"]])
def test_a_sorted_pipe(command, large, piped, flags):
    piped(gzip.compress(Path(write("rows.jsonl", by_label(as_rows(ROWS)))).read_bytes()))
    assert "sorted" not in trained(command, "-", *flags)
    assert as_good_as_shuffled(command)


def test_sorted_rows_that_must_keep_their_order_are_told_of(command, large, piped, monkeypatch):
    monkeypatch.setattr("fastlr.loading.plain_part_bytes", lambda memory: 1 << 15)
    piped(Path(write("rows.jsonl", by_label(as_rows(ROWS)))).read_bytes())
    said = trained(command, "-", "--no-shuffle")
    assert "as if they were sorted by label" in said and "'c2'" in said
    assert "held_out" not in facts(command) and facts(command)["rows"] == ROWS


def test_threads_change_no_bit(command, large, piped, one_fold):
    content = Path(write("rows.jsonl", as_rows(ROWS, classes=20))).read_bytes()
    for name, threads in ("a", 1), ("b", 2):
        trained(command, "rows.jsonl", "--threads", threads, name=name)
        piped(gzip.compress(content))
        assert "warning" not in trained(command, "-", "--threads", threads, name=f"piped-{name}")
    assert weights("a") == weights("b") and weights("piped-a") == weights("piped-b")


def test_a_bad_line_is_named_though_pieces_are_read(command, large):
    lines = Path(write("rows.svm", as_rows(ROWS))).read_text().splitlines()
    lines[7000] += " 3:x"
    result = command("train", files.put("rows.svm", "\n".join(lines)), "-o", "m", *ONLINE)
    assert result.status != 0 and "line 7001" in result.err.replace(",", "")


@pytest.mark.parametrize(
    ("flags", "way_out"),
    [
        (["--multi-class", "tree"], "'auto' fits one"),
        (["--l1-ratio", 1], "'newton'"),
        (["--scheduler", "tcp://127.0.0.1:1"], "run on a cluster"),
        (["--checkpoint", "saved"], "fastlr update"),
        (["--weighting", "nb"], "nb"),
    ],
)
def test_what_it_lacks_is_refused(command, flags, way_out):
    result = command("train", write("rows.jsonl", as_rows(60)), "-o", "m", *ONLINE, *flags)
    assert result.status != 0 and way_out in result.err and not Path("m").exists()


@pytest.mark.parametrize("suffix", ["csv", "vw", "svm"])
def test_updates_equal_one_pass(command, suffix):
    rows = as_rows(3000)
    trained(command, write(f"all.{suffix}", rows), name="whole")
    trained(command, write(f"first.{suffix}", rows[:1000]))
    for start in 1000, 2000:
        result = command("update", "m", write(f"more.{suffix}", rows[start:][:1000]), "-o", "m")
        assert "learnt 1,000 more rows" in result.err and "warning" not in result.err
    assert accuracy(command, suffix) > accuracy(command, suffix, "whole") - 0.015
    assert facts(command)["rows"] == 3000
    assert facts(command)["held_out"]["accuracy"] == pytest.approx(
        accuracy(command, suffix), abs=0.1
    )


@pytest.mark.parametrize(("suffix", "before", "after"), [("jsonl", 2, 3), ("svm", 3, 18)])
def test_an_update_brings_words_and_classes(command, suffix, before, after):
    trained(command, write(f"first.{suffix}", as_rows(300, before)))
    earlier = Path("m").read_bytes()
    more = write(f"more.{suffix}", as_rows(4000, after, seed=1))
    assert "with the new classes" in command("update", "m", more, "-o", "new").err
    trained(command, more, name="whole")
    found, best = (accuracy(command, suffix, name, after) for name in ("new", "whole"))
    assert found > best - 0.02 and Path("m").read_bytes() == earlier
    if suffix == "jsonl":
        assert fastlr.load("new").top_features(1)["c2"][0][0][:2] == "w2"


def test_an_update_that_forgets_says_so(command):
    rows = as_rows(4000)
    trained(command, write("first.jsonl", [row for row in rows if row["label"] != "c2"]))
    more = write("more.jsonl", [row for row in rows if row["label"] == "c2"])
    before, refused = facts(command), command("update", "m", more, "-o", "m")
    assert (refused.status, facts(command)) == (1, before)
    for result in refused, command("update", "m", more, "-o", "other"):
        assert "mix them with rows like the earlier" in result.err
    assert not hasattr(fastlr.load("other"), "held_out_")


def test_a_large_model_gets_words_and_classes_and_holds_no_rows(command, large):
    trained(command, write("first.jsonl", as_rows(6000, 2)))
    before = facts(command)
    assert command("update", "m", write("few.jsonl", as_rows(9, 2)), "-o", "m").status == 0
    assert [facts(command)[key] == before[key] for key in ("held_out", "calibration")] == [True] * 2
    more = write("more.jsonl", as_rows(ROWS, seed=1))
    assert "with the new classes 'c2'" in command("update", "m", more, "-o", "m").err
    model = fastlr.load("m").partial_fit(["a purring kitten"] * 300, ["cats"] * 300)
    assert accuracy(command) > 0.7 and model.predict(["a purring kitten"]) == ["cats"]
    assert not any("indices" in name or "labels" in name for name in weights("m"))


def test_a_failed_update_leaves_the_model(command, monkeypatch):
    trained(command, write("rows.jsonl", as_rows(200)))
    earlier = Path("m").read_bytes()
    assert "reads as svmlight" in command("update", "m", write("x.svm", as_rows(9)), "-o", "m").err

    def killed(file, *arguments, **settings):
        file.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(archive, "write", killed)
    assert command("update", "m", "rows.jsonl", "-o", "m").status != 0
    assert Path("m").read_bytes() == earlier


@pytest.mark.parametrize("flags", [[], [*ONLINE, "--max-weights", 50]])
def test_other_models_are_not_updated(command, flags):
    assert command("train", write("rows.jsonl", as_rows(200)), "-o", "m", *flags).status == 0
    result = command("update", "m", "rows.jsonl", "-o", "new")
    assert result.status != 0 and "train anew" in result.err and not Path("new").exists()


def test_weights_several_labels_and_a_promise_last_through_an_update(command):
    rows = [
        {"labels": [row["label"], *["w0"] * ("w0 " in row["text"])], "text": row["text"], "s": 2}
        for row in as_rows(3000)
    ]
    wrong = [row | {"labels": ["c0"], "s": 0} for row in rows]
    flags = "--weight-column", "s", "--label-column", "labels", "--target-precision", 0.8
    trained(command, write("first.jsonl", rows[:1500]), *flags)
    assert command("update", "m", write("more.jsonl", rows[1500:] + wrong), "-o", "m").status == 0
    assert facts(command)["target_precision"] == 0.8
    assert sorted(fastlr.load("m").predict(["w0 w21 w22 w23 w24 w25 w26"])[0]) == ["c2", "w0"]


def test_weights_keep_to_the_budget(command):
    rows = [row | {"text": f"{row['text']} a{k} b{k}"} for k, row in enumerate(as_rows(4000, 40))]
    said = trained(command, write("rows.jsonl", rows), "--memory", "1M")
    assert "raise --memory" in said and facts(command)["rows"] == 4000


def test_folds_take_the_solver_too(command):
    found = command("cv", write("rows.jsonl", as_rows(1500)), *ONLINE, "--json").json
    assert 0.68 < found["accuracy"] < 0.8, json.dumps(found)


@pytest.mark.parametrize("kind", ["text", "table", "svmlight", "vw"])
def test_the_online_models_of_a_release_go_on(command, kind):
    folder = Path(__file__).parents[1] / "saved" / "56c5a7f"
    rows = folder / released.COMMANDS[f"command-online-{kind}"].split()[0]
    stored = folder / f"command-online-{kind}.fastlr"
    assert command("update", stored, rows, "-o", "m").status == 0
    before, after = (command("evaluate", x, rows, "--json").json for x in (stored, "m"))
    assert facts(command)["rows"] == 2 * before["rows"] and after["accuracy"] >= before["accuracy"]
    assert "online.indices.npy" in weights(stored).keys() - weights("m").keys()


def test_a_stored_online_model_goes_on(command):
    stored = Path(__file__).parents[1] / "saved" / "v3-online.fastlr"
    probabilities = fastlr.load(stored).predict_proba(["w1 w2 w15"])[0]
    assert probabilities == pytest.approx([0.55357, 0.287539, 0.158892], abs=1e-5)
    more = write("more.jsonl", as_rows(600, seed=1))
    assert "warning" not in command("update", stored, more, "-o", "m").err
    assert facts(command)["rows"] == 800 and accuracy(command) > 0.7
