"""A flat model of matrices as an ONNX graph, of standard operators only."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fastlr.errors import InputError, missing_extra
from fastlr.model.decision import KNEE, Decision
from fastlr.model.flat import Flat
from fastlr.model.trained import Model
from fastlr.runtime.atomic import replacing

try:
    from onnx import TensorProto, ValueInfoProto, helper, numpy_helper
except ImportError as error:
    raise missing_extra("ONNX", "onnx") from error

_OPSET, _IR_VERSION = 13, 7  # old enough for the runtimes that are in service
_LARGEST = (2 << 30) - (1 << 24)  # bytes of weights: Protocol Buffers end at 2 GiB


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def _name(self, value: str | np.ndarray) -> str:
        if isinstance(value, str):
            return value
        self.constants.append(numpy_helper.from_array(value, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def __call__(
        self, operator: str, *inputs: str | np.ndarray, name: str = "", **settings: Any
    ) -> str:
        name = name or f"step{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, list(map(self._name, inputs)), [name], **settings)
        )
        return name


def _scores(graph: _Graph, flat: Flat) -> str:
    """Add the scores, in float64 if the model is: columns far from 0 cancel most digits."""
    dtype, X = np.result_type(flat.dtype, flat.intercept), "X"
    if flat.table.shape[0] * flat.outputs * dtype.itemsize > _LARGEST:
        raise InputError("these weights are past ONNX's limit of 2 GiB; export to a folder")
    if flat.subset is not None:
        X = graph("Gather", X, flat.subset.ids.astype(np.int64), axis=1)
    X = graph("Cast", X, to=helper.np_dtype_to_tensor_dtype(dtype))
    weights, intercept = (each.astype(dtype) for each in flat.classes(slice(None)))
    return graph("Add", graph("MatMul", X, weights), intercept)


def _by_class(graph: _Graph, z: str, decision: Decision) -> str:
    return graph("Concat", graph("Neg", z), z, axis=1) if decision.binary else z


def _bent(graph: _Graph, z: str, bend: tuple[float, ...]) -> str:
    low, middle, high, level, knee, zero = (np.array(x, "f4") for x in (*bend, KNEE, 0))
    pieces = (
        graph("Mul", graph("Min", graph("Sub", z, knee), zero), low),
        graph("Mul", graph("Clip", z, knee, zero), middle),
        graph("Mul", graph("Max", z, zero), high),
    )
    return graph("Sum", *pieces, level)


def _logits(graph: _Graph, scores: str, decision: Decision) -> str:
    z, bend = graph("Cast", scores, to=TensorProto.FLOAT), decision.bend
    if bend and not decision.independent:
        z = _bent(graph, z, bend)
    elif not (decision.independent or decision.softmax):
        z = graph("Neg", graph("Softplus", graph("Neg", z)))
    if (decision.scale, decision.shift) != (1, 0):
        z = graph("Mul", z, np.array(decision.scale, "f4"))
        z = graph("Add", z, np.array(decision.shift, "f4"))
    z = _bent(graph, z, bend) if bend and decision.independent else z
    if decision.tail:
        width, slope, far = (np.array(x, "f4") for x in decision.tail)
        behind = graph("Sub", graph("ReduceMax", z, axes=[1]), z)
        near = graph("Mul", graph("Min", behind, width), np.array(far - slope))
        z = graph("Sub", near, graph("Mul", behind, far))
    return z if decision.offsets is None else graph("Add", z, np.array(decision.offsets, "f4"))


def _labels_given(graph: _Graph, scores: str, decision: Decision) -> str:
    """Add the mask of each row's labels, for multilabel."""
    if (least := decision.min_probability) is not None:
        return graph("GreaterOrEqual", "probabilities", np.array([least], "f4"))
    z = graph("Cast", scores, to=TensorProto.FLOAT)
    given = graph(
        "Greater", z, np.array([(decision.least_logit - decision.shift) / decision.scale], "f4")
    )
    if decision.at_least_one:
        return graph("Or", given, graph("Cast", graph("Hardmax", z, axis=1), to=TensorProto.BOOL))
    return given


def _with_positive(graph: _Graph, scores: str, model: Model) -> str:
    """Put the positive class first from its threshold on, and last below it."""
    passes = graph(
        "GreaterOrEqual", "probabilities", np.array([model.decision.positive_from], "f4")
    )
    own = graph("Where", passes, np.array([np.inf], "f4"), np.array([-np.inf], "f4"))
    is_positive = np.arange(len(model.classes)) == model.decision.positive
    return graph("Where", is_positive, own, graph("Cast", scores, to=TensorProto.FLOAT))


def _label(graph: _Graph, scores: str, model: Model) -> Any:
    if model.decision.multilabel:
        given = _labels_given(graph, scores, model.decision.after_adjusting)
        graph("Cast", given, name="label", to=TensorProto.INT64)
        return helper.make_tensor_value_info(
            "label", TensorProto.INT64, ["rows", len(model.classes)]
        )
    labels = np.array(model.labels)
    if labels.dtype.kind not in "biuf":
        labels = np.array(list(map(str, model.labels)), object)
    if model.decision.positive_from is not None:
        scores = _with_positive(graph, scores, model)
    graph("Gather", labels, graph("ArgMax", scores, axis=1, keepdims=0), name="label")
    return helper.make_tensor_value_info(
        "label", helper.np_dtype_to_tensor_dtype(labels.dtype), ["rows"]
    )


def _results(graph: _Graph, model: Model) -> list[ValueInfoProto]:
    decision, outputs, shares = model.decision, _scores(graph, model.flat), []
    if decision.grade_range:
        low, high = (np.array(x, "f4") for x in decision.grade_range)
        share = graph(
            "Reshape", graph("Sigmoid", _logits(graph, outputs, decision)), np.array([-1], "i8")
        )
        graph("Add", graph("Mul", share, np.array(high - low)), low, name="grade")
        return [helper.make_tensor_value_info("grade", TensorProto.FLOAT, ["rows"])]
    scores, shape = _by_class(graph, outputs, decision), ("rows", len(model.classes))
    if decision.probabilistic:
        logits = _by_class(graph, _logits(graph, outputs, decision), decision)
        graph("Sigmoid" if decision.independent else "Softmax", logits, name="probabilities")
        scores = logits if decision.adjusts else scores
        shares.append(helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, shape))
    return [_label(graph, scores, model), *shares]


def write(model: Model, path: Path) -> None:
    decision, results = model.decision, _results(graph := _Graph(), model)
    X = helper.make_tensor_value_info("X", TensorProto.FLOAT, ["rows", model.scorer.n_features])
    proto = helper.make_model(
        helper.make_graph(graph.nodes, "fastlr", [X], results, graph.constants),
        producer_name="fastlr",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    if (least := decision.abstains_below) and not decision.multilabel:
        helper.set_model_props(proto, {"min_probability": repr(least)})
        warnings.warn(
            f"an ONNX label cannot be null, so abstain where its probability is below {least!r}; "
            "the file's metadata has that as min_probability",
            stacklevel=2,
        )
    with replacing(path) as file:
        file.write(proto.SerializeToString())
