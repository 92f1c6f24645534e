"""Finding a sentence encoder's files, in a folder or on Hugging Face, and reading its settings.

Only weights and JSON are read, so no code of the repository is run.
"""

import functools
import hashlib
import importlib.util
import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastlr.errors import InputError, missing_extra

TOKENISER = "tokenizer.json"
POOLINGS = {
    "mean": "mean_tokens",
    "cls": "cls_token",
    "max": "max_tokens",
    "lasttoken": "lasttoken",
    "weightedmean": "weightedmean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}  # the two spellings that sentence-transformers has for each

_WEIGHTS = "onnx/model.onnx", "model.onnx"
_FETCHED = [*_WEIGHTS, TOKENISER, "modules.json", "*config*.json"]
_USUAL_TOKENS = 256


def check_extra() -> None:
    if not all(
        map(importlib.util.find_spec, ("onnx", "onnxruntime", "tokenizers", "huggingface_hub"))
    ):
        raise missing_extra("an encoder", "encoder")


def _snapshot(name: str, files: Sequence[str], revision: str | None) -> Path:
    import huggingface_hub
    from tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: object, **given: Any) -> None:
            given = {key: x for key, x in given.items() if key != "name"}
            is_seen = sys.stderr is not None and sys.stderr.isatty()
            super().__init__(*arguments, **given | {"leave": False, "disable": not is_seen})

    return Path(
        huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=list(files), tqdm_class=Bar
        )
    )


def _is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _lacking(folder: Path, name: str) -> list[Path]:
    return [path for path in graph_of(weights_in(folder, name)).files if not path.is_file()]


def _fetched(name: str, revision: str | None, doubt: str) -> Path:
    try:
        folder = _snapshot(name, _FETCHED, revision)
        if lacking := [path.relative_to(folder).as_posix() for path in _lacking(folder, name)]:
            _snapshot(name, lacking, folder.name)
        return folder
    except InputError:
        raise
    except Exception as error:  # the hub's own kinds, and those of its HTTP library
        cause = str(error).strip().partition("\n")[0].rstrip(".")[:200]
        cause = "HF_HUB_OFFLINE is set, and it is not cached" if _is_offline() else cause
        raise InputError(
            f"cannot fetch the encoder {name!r} from Hugging Face ({cause}){doubt}, or give the "
            "folder of a copy as the encoder (--encoder FOLDER)"
        ) from error


@functools.cache
def latest(name: str) -> Path:
    """Return the folder of its newest revision, which is named after that."""
    return _fetched(name, None, ", and there is no such folder; check the name and the network")


def of_revision(name: str, revision: str) -> Path:
    """Return the folder of this revision. The network is used only if it is not cached."""
    from huggingface_hub import try_to_load_from_cache

    cached = {x: try_to_load_from_cache(name, x, revision=revision) for x in (TOKENISER, *_WEIGHTS)}
    found = [path for path in cached.values() if isinstance(path, str)]
    is_begun = len(found) > 1 and found[0] == cached[TOKENISER]
    if is_begun and not _lacking(folder := Path(found[0]).parent, name):
        return folder
    if not _is_offline():
        warnings.warn(f"fetching the encoder {name} from Hugging Face, once", stacklevel=2)
    return _fetched(name, revision, "; fetch it with the network on")


def weights_in(folder: Path, name: str) -> Path:
    usual = [folder / x for x in _WEIGHTS if (folder / x).is_file()]
    found = usual[:1] or [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]
    if len(found) != 1:
        raise InputError(
            f"the encoder {name!r} has no ONNX weights at {_WEIGHTS[0]}; take an ONNX copy of it, "
            "such as Xenova/all-MiniLM-L6-v2, or put its weights there"
        )
    if not (folder / TOKENISER).is_file():
        raise InputError(f"the encoder {name!r} has no {TOKENISER}; copy its whole folder")
    return found[0]


class Graph(NamedTuple):
    operators: set[str]
    files: list[Path]  # in which it keeps tensors, as one past 2 GB must


def graph_of(weights: Path) -> Graph:
    return _graph(weights, (status := weights.stat()).st_size, status.st_mtime_ns)


@functools.lru_cache(2)
def _graph(weights: Path, *_stamp: int) -> Graph:
    import onnx

    try:
        graph = onnx.load(weights, load_external_data=False).graph
    except Exception:  # ONNX Runtime says what is wrong with it
        return Graph(set(), [])
    tensors = [*graph.initializer, *(x.t for node in graph.node for x in node.attribute)]
    names = {x.value for each in tensors for x in each.external_data if x.key == "location"}
    return Graph({node.op_type for node in graph.node}, [weights.parent / x for x in sorted(names)])


def digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def check_steps(folder: Path, name: str, prompt: str) -> None:
    """Refuse an encoder whose vectors take steps after the graph that fastlr does not apply."""
    modules = {x["type"].rpartition(".")[2] for x in _read(folder, "modules.json")}
    others = sorted(modules - {"Transformer", "Pooling", "Normalize"})
    if prompt and _pooling(folder)[0].get("include_prompt") is False:
        others.append("include_prompt: false")
    if others:
        raise InputError(
            f"the encoder {name!r} has {others[0]}, which fastlr does not apply; export it "
            "whole, with an output called sentence_embedding, or take another"
        )


def _read(folder: Path, name: str) -> Any:
    return json.loads(path.read_bytes()) if (path := folder / name).is_file() else {}


def _pooling(folder: Path) -> tuple[dict[str, Any], bool]:
    """Return the settings of the pooling, and whether it is listed as a module."""
    paths = [x["path"] for x in _read(folder, "modules.json") if x["type"].endswith("Pooling")]
    return _read(folder, f"{paths[0] if paths else '1_Pooling'}/config.json"), bool(paths)


def settings_in(folder: Path) -> dict[str, Any]:
    """Return the pooling, length, letter case and prompt that sentence-transformers would use."""
    read = functools.partial(_read, folder)
    given, is_listed = _pooling(folder)
    pooling = given.get("pooling_mode") or [
        name for name, key in POOLINGS.items() if given.get(f"pooling_mode_{key}")
    ]
    own, prompts = read("sentence_bert_config.json"), read("config_sentence_transformers.json")
    limits = (
        own.get("max_seq_length") or (None if is_listed else _USUAL_TOKENS),
        read("tokenizer_config.json").get("model_max_length"),
        read("config.json").get("max_position_embeddings"),
    )
    return {
        "pooling": (pooling,) if isinstance(pooling, str) else tuple(pooling or ["mean"]),
        "max_tokens": min((int(x) for x in limits if x and 0 < x < 1e6), default=_USUAL_TOKENS),
        "lower_case": bool(own.get("do_lower_case")),
        "prompt": prompts.get("prompts", {}).get(prompts.get("default_prompt_name"), ""),
    }
