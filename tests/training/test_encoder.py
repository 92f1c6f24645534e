"""Sentence encoders: a tiny generated one everywhere, and the real MiniLM where it can be had."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from encoders import SPELLED, WORDS, rows, write_encoder
from sklearn.base import clone

import fastlr
from fastlr.errors import InputError
from fastlr.featurise import encoder as module
from fastlr.featurise import encoder_files
from fastlr.featurise.encoder import SentenceEncoder

MINILM = "Xenova/all-MiniLM-L6-v2"


def write_rows(name, count, seed=0):
    pairs = enumerate(zip(*rows(count, seed), strict=True))
    lines = (json.dumps({"label": y, "text": x, "floor": k % 4}) + "\n" for k, (x, y) in pairs)
    Path(name).write_text("".join(lines))


@pytest.fixture
def encoded(monkeypatch):
    """The tokens of each text that the network is run on, but for the probe that opens it."""
    seen, run = [], module._Network.vectors

    def counting(self, ids, pooling):
        seen.extend(tuple(row) for row in ids.tolist() if row != [WORDS] * 2)
        return run(self, ids, pooling)

    monkeypatch.setattr(module._Network, "vectors", counting)
    return seen


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({}, lambda x: x.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode": "weightedmean"}, lambda x: np.arange(1, len(x) + 1) @ x),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda x: np.append(x.mean(0), x.max(0)),
        ),
    ],
)
def test_pooling_and_length_follow_the_configuration(pooling, pool, tmp_path):
    own = {"max_seq_length": 4, "do_lower_case": True}
    table = write_encoder(tmp_path, pooling=pooling, sentence_bert_config=own)
    ids = [[5], [1, 2, 3, 4], [9, 8, 7, 6, 5], [3, 1], [5]]
    texts = [" ".join(SPELLED[k].upper() for k in own) for own in ids]
    vectors, cuts = SentenceEncoder.named(str(tmp_path)).encode([*texts, " "])
    wanted = np.array([pool(table[own[:4]]) for own in ids])
    wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors[:-1], wanted, atol=1e-6)
    assert not vectors[-1].any()
    assert cuts.tolist() == [False, False, True, False, False, False]


def test_it_learns_explains_and_is_stored(tiny_encoder, tmp_path, encoded):
    training, (texts, labels) = rows(90), rows(300, 1)
    model = fastlr.TextClassifier(encoder=tiny_encoder).fit(*training)
    assert len(encoded) == len(set(training[0]))
    assert (
        model.score(texts, labels)
        > 0.95
        > 0.6
        > clone(model).set_params(encoder=None).fit(*training).score(texts, labels)
    )
    why = model.explain(training[0][0])
    assert [name for name, _ in why.contributions].count("(encoder)") == 1
    assert sum(share for _, share in why.contributions) == pytest.approx(why.score, abs=1e-5)
    assert all(len(pairs) == 5 for pairs in model.top_features(5).values())
    assert model.vectorizer_.transform(texts).shape[0] == len(texts)
    wanted = model.predict_proba(texts)
    np.testing.assert_array_equal(model.predict_proba(texts[:1]), wanted[:1])
    model.save(tmp_path / "m")
    moved = fastlr.load(tmp_path / "m", encoder=shutil.copytree(tiny_encoder, tmp_path / "moved"))
    for other in fastlr.load(tmp_path / "m"), pickle.loads(pickle.dumps(model)), moved:
        np.testing.assert_array_equal(other.predict_proba(texts), wanted)
        assert clone(other).fit(*training).score(texts, labels) > 0.95
    for path in "out", "out.onnx":
        with pytest.raises(InputError, match="an export cannot hold the encoder"):
            model.export(tmp_path / path)
        assert not (tmp_path / path).exists()


def test_an_encoder_that_knows_nothing_gets_little_weight(tmp_path, command):
    write_encoder("noise", knows=False)
    texts, labels = rows(400)
    marked = [
        f"{x} {y if k % 5 else ''}" for k, (x, y) in enumerate(zip(texts, labels, strict=True))
    ]
    both = [fastlr.TextClassifier(encoder=x).fit(marked, labels) for x in ("noise", None)]
    assert both[0].held_out_["log_loss"] < 1.05 * both[1].held_out_["log_loss"]
    both[0].save("m")
    assert command("info", "m", "--json").json["encoder"]["weight"] < 0.5


@pytest.mark.parametrize(
    "flags",
    [
        "--all-columns --column text=text",
        "--multi-class tree",
        "--memory 1M --target-precision 0.9 -C 10 --tol 0.01",
        "--solver online",
        "--max-size 20K",
        "--label-separator , --weight-column floor",
    ],
)
def test_wherever_a_text_model_works(flags, tiny_encoder, command, encoded, one_fold):
    write_rows("train.jsonl", 1500 if "memory" in flags else 200)
    write_rows("test.jsonl", 100, 1)
    result = command("train", "train.jsonl", "-o", "m", "--encoder", tiny_encoder, *flags.split())
    assert result.status == 0, result.err
    assert len(encoded) == len(set(encoded))
    assert command("evaluate", "m", "test.jsonl", "--json").json["precision_at_1"] > 0.9
    row = json.dumps({"text": SPELLED[1], "floor": 1}) if "columns" in flags else SPELLED[1]
    why = command("explain", "m", row, "--json").json
    assert dict(why["contributions"])["(encoder)"] > 0
    assert sum(share for _, share in why["contributions"]) == pytest.approx(why["score"], abs=1e-4)
    if "online" in flags:
        assert (
            command("update", "m", "test.jsonl", "-o", "m", "--encoder", tiny_encoder).status == 0
        )
        assert fastlr.load("m").partial_fit(*rows(9, 2)).score(*rows(100, 3)) > 0.9


def test_each_text_is_encoded_once_a_run(tiny_encoder, command, encoded):
    write_rows("rows.jsonl", 120)
    command("train", "rows.jsonl", "-o", "m", "--encoder", tiny_encoder)
    for line in (
        f"cv rows.jsonl --folds 3 --encoder {tiny_encoder}",
        f"audit rows.jsonl --folds 2 --encoder {tiny_encoder}",
        "filter m rows.jsonl --class t1 --top-share 0.3 -o best/",
    ):
        encoded.clear()
        assert command(*line.split()).status == 0
        assert len(encoded) == len(set(rows(120)[0]))
    assert Path("best/rows.jsonl").read_text().count('"t1"') > 30


def test_on_a_cluster(tiny_encoder, command, client, one_fold):
    write_rows("rows.jsonl", 120)
    address = "--scheduler", client.scheduler.address
    path = Path("rows.jsonl").resolve()
    flags = "--encoder", tiny_encoder, "-C", 1, "--tol", 0.1  # each round on a cluster takes long
    assert command("train", path, "-o", "m", *flags, *address).status == 0
    assert command("predict", "m", path, "-o", "out/", *address).status == 0
    assert Path("out/rows.jsonl.jsonl").read_text() == command("predict", "m", path).out


def test_cut_texts_are_counted(tiny_encoder):
    texts, labels = rows(30)
    with pytest.warns(fastlr.DataWarning, match="2 texts are longer than 256 tokens"):
        fastlr.TextClassifier(encoder=tiny_encoder).fit(
            ["a " * 257, "b" * 10**6, *texts[2:]], labels
        )


def one_line(result, *words):
    assert result.status == 1
    assert result.err.count("\n") == 1, result.err
    assert all(word in result.err for word in words), result.err


def test_what_is_wrong_is_said_before_the_rows_are_read(tiny_encoder, command, monkeypatch):
    def train(name):
        return command("train", "absent.csv", "-o", "m", "--encoder", name)

    for name, lost in {"bare": "onnx/model.onnx", "mute": "tokenizer.json"}.items():
        (shutil.copytree(tiny_encoder, Path(name)) / lost).unlink()
        one_line(train(name), lost)
    (shutil.copytree(tiny_encoder, Path("cut")) / "onnx/model.onnx").write_bytes(b"\x08")
    one_line(train("./nowhere"), "does not exist")
    one_line(train("cut"), "does not run")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    one_line(train("nobody/nothing"), "HF_HUB_OFFLINE", "--encoder FOLDER")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    one_line(train(tiny_encoder), '".[encoder]"')


def test_rows_with_no_text_are_refused(tiny_encoder, command):
    Path("a.svm").write_text("0 1:1\n1 2:1\n")
    assert "needs texts" in command("train", "a.svm", "-o", "m", "--encoder", tiny_encoder).err
    with pytest.raises(InputError, match="no column is one"):
        fastlr.TableClassifier(encoder=tiny_encoder).fit({"a": [1, 2] * 9}, [0, 1] * 9)


def test_a_model_takes_only_its_own_encoder(command):
    write_encoder("first")
    write_encoder("second", seed=1)
    write_rows("rows.jsonl", 30)
    command("train", "rows.jsonl", "-o", "m", "--encoder", "first")
    wanted = command("predict", "m", "rows.jsonl").rows
    Path("first").rename("moved")
    one_line(command("predict", "m", "rows.jsonl"), "does not exist", "--encoder FOLDER")
    assert command("info", "m").status == command("explain", "m").status == 0
    assert command("predict", "m", "rows.jsonl", "--encoder", "moved").rows == wanted
    moved = pickle.loads(pickle.dumps(fastlr.load("m", encoder="moved")))
    assert moved.predict(rows(30)[0]).tolist() == [row["label"] for row in wanted]
    Path("second").rename("first")
    one_line(command("predict", "m", "rows.jsonl", "-o", "out/"), "checksum")
    assert not Path("out").exists()
    with pytest.raises(InputError, match="checksum"):
        fastlr.load("m", encoder="first")


def test_a_loaded_model_fetches_its_revision_and_says_so(command, monkeypatch):
    write_encoder(snapshot := Path("0123abcd").resolve())
    asked = []
    monkeypatch.setattr(
        encoder_files, "_snapshot", lambda name, _, revision: asked.append(revision) or snapshot
    )
    monkeypatch.setattr(encoder_files, "latest", encoder_files.latest.__wrapped__)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    fastlr.TextClassifier(encoder="generated/tiny").fit(*rows(30)).save("m")
    model, before = fastlr.load("m"), len(asked)
    with pytest.warns(UserWarning, match="fetching the encoder generated/tiny"):
        model.predict(["a"])
    model.predict(["b"])
    assert asked[before:] == ["0123abcd"]


def test_a_quantised_encoder_gives_a_text_one_vector_in_any_batch(tmp_path):
    write_encoder(tmp_path, quantises=True)
    encoder, texts = SentenceEncoder.named(str(tmp_path)), rows(30)[0]
    alone = [encoder.encode([text])[0][0] for text in texts]
    np.testing.assert_array_equal(encoder.encode(texts)[0], alone)


def test_outside_weights_are_fetched_and_checked_under_any_name(tmp_path, monkeypatch):
    write_encoder(hub := tmp_path / "hub")
    graph, outside = hub / "onnx/model.onnx", "onnx/tensors.bin"
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="tensors.bin")
    shutil.copytree(hub, cache := tmp_path / "0123abcd")
    (cache / outside).unlink()  # as a download that was cut leaves it

    def snapshot(name, files, revision):
        if outside in files:
            shutil.copy(hub / outside, cache / outside)
        return cache

    monkeypatch.setattr(encoder_files, "_snapshot", snapshot)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, x, **k: str(cache / x))
    with pytest.warns(UserWarning, match="fetching"):
        encoder = SentenceEncoder.named(str(encoder_files.of_revision("a/b", cache.name)))
    (cache / outside).write_bytes((hub / outside).read_bytes() + b"\0")
    with pytest.raises(InputError, match="checksum"):
        SentenceEncoder(encoder.description).open()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modules": [{"type": "sentence_transformers.models.Dense", "path": "2"}]}, "Dense"),
        ({"output": "logits"}, "as a classifier does"),
        (
            {
                "pooling": {"include_prompt": False},
                "config_sentence_transformers": {"prompts": {"a": "b"}, "default_prompt_name": "a"},
            },
            "include_prompt",
        ),
    ],
)
def test_steps_that_are_not_applied_are_refused(settings, message, tmp_path):
    write_encoder(tmp_path, **settings)
    with pytest.raises(InputError, match=message):
        SentenceEncoder.named(str(tmp_path))


def test_the_core_imports_nothing_of_the_extra():
    code = (
        "import fastlr, sys; fastlr.TextClassifier().fit(['a', 'b'], [0, 1]); print(*sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert not {b"onnxruntime", b"tokenizers", b"huggingface_hub"} & set(printed.split())


def test_minilm():
    try:
        encoder = SentenceEncoder.named(MINILM)
    except InputError as error:
        pytest.skip(str(error))
    assert (encoder.description.size, encoder.description.max_tokens) == (384, 256)
    texts = ["my card was stolen", "a thief took my card", "the pasta was tasty", "a good soup"]
    model = fastlr.TextClassifier(encoder=MINILM).fit(texts, ["bank", "bank", "food", "food"])
    assert model.predict(["delicious noodles", "lost Visa"]).tolist() == ["food", "bank"]
    vectors, cuts = encoder.encode([*texts, "word " * 254, "word " * 255])
    assert cuts.tolist() == [False] * 5 + [True]
    np.testing.assert_array_equal(vectors[4], vectors[5])
    np.testing.assert_allclose(encoder.encode(texts[:1])[0], vectors[:1], atol=1e-6)
