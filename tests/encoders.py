"""A tiny generated sentence encoder, and texts of its words."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TOPICS, WORDS, SIZE = 3, 3000, 12
SPELLED = ["".join(x) for x in np.random.default_rng(0).choice(list("abcdefghij"), (WORDS, 9))]


def write_encoder(folder, seed=0, knows=True, output="states", quantises=False, **settings):
    """A token's state is a row of a table. If it `knows` the words, those of a topic lie close."""
    rng, folder = np.random.default_rng(seed), Path(folder)
    table = rng.standard_normal((WORDS + 1, SIZE)).astype(np.float32)
    table[np.arange(WORDS), np.arange(WORDS) % TOPICS] += 4 * knows
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["exact" if quantises else output])]
    if quantises:
        nodes.append(helper.make_node("DynamicQuantizeLinear", ["exact"], ["q", "scale", "zero"]))
        nodes.append(helper.make_node("DequantizeLinear", ["q", "scale", "zero"], [output]))
    graph = helper.make_graph(
        nodes,
        "encoder",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "tokens"])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["texts", "tokens", SIZE])],
        [numpy_helper.from_array(table, "table")],
    )
    (folder / "onnx").mkdir(parents=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(model, folder / "onnx/model.onnx")
    vocabulary = {word: k for k, word in enumerate([*SPELLED, "?"])}
    settings["tokenizer"] = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    for name, value in settings.items():
        path = folder / ("1_Pooling/config.json" if name == "pooling" else f"{name}.json")
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(value))
    return table


def rows(count, seed=0, words=WORDS):
    """Few rows share a word, so n-grams learn next to nothing."""
    rng = np.random.default_rng(seed)
    topics = rng.integers(TOPICS, size=count)
    ids = [rng.integers(words // TOPICS, size=rng.integers(2, 6)) * TOPICS + k for k in topics]
    return [" ".join(SPELLED[k] for k in own) for own in ids], [f"t{k}" for k in topics]
