"""A sentence encoder on ONNX Runtime: from texts to vectors of length 1.

A batch has texts of one length, so no time is lost on padding. A text's vector does not depend on
the others in its batch.
"""

import functools
import hashlib
import itertools
import os
import re
import sqlite3
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.featurise import encoder_files
from fastlr.runtime.atomic import writing_temporary
from fastlr.runtime.threads import as_they_end
from fastlr.settings.checks import require

_TOKENS_A_BATCH, _TEXTS_AT_ONCE = 512, 8192
_CHARACTERS_A_TOKEN = 32  # at most, in any real text; the rest of a long one is not tokenised

WHOLE = "sentence_embedding"  # the output of a graph that has all steps

_opening = threading.Lock()


@dataclass(frozen=True)
class EncoderIdentity:
    """What a model file keeps of its encoder."""

    name: str  # on Hugging Face or, with no revision, a folder
    revision: str | None
    checksum: str  # of its weights and its tokeniser
    pooling: tuple[str, ...]
    max_tokens: int
    lower_case: bool
    prompt: str
    size: int = 0  # of a vector

    def __post_init__(self) -> None:
        is_known = bool(self.pooling) and set(self.pooling) <= encoder_files.POOLINGS.keys()
        require(is_known, "pooling", self.pooling, f"among {', '.join(encoder_files.POOLINGS)}")
        require(self.max_tokens > 0, "max_tokens", self.max_tokens, "positive")

    def to_json(self) -> dict[str, object]:
        return asdict(self) | {"pooling": list(self.pooling)}


def _pooled(states: np.ndarray, pooling: str) -> np.ndarray:
    """Pool (texts, tokens, size) into (texts, size)."""
    length = states.shape[1]
    if pooling in ("cls", "lasttoken"):
        return states[:, 0 if pooling == "cls" else -1]
    if pooling == "weightedmean":
        return np.average(states, axis=1, weights=np.arange(1, length + 1))
    if pooling == "max":
        return states.max(axis=1)
    return states.sum(axis=1) / (length if pooling == "mean" else length**0.5)


class _Network:
    """The files, opened. Threads can share it."""

    def __init__(self, tokeniser: Path, weights: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a batch for each thread is quicker
        options.log_severity_level = 4  # what fails is raised
        onnxruntime.disable_telemetry_events()
        self._session = onnxruntime.InferenceSession(
            str(weights), options, providers=["CPUExecutionProvider"]
        )
        names = [output.name for output in self._session.get_outputs()]
        self.output = WHOLE if WHOLE in names else names[0]
        # Such a graph quantises a whole batch by one scale, so each text must run alone.
        self.mixes_rows = any(
            "DynamicQuantize" in x for x in encoder_files.graph_of(weights).operators
        )
        self._json, self._tokenisers = tokeniser.read_text("utf-8"), dict[int, Any]()

    def tokeniser(self, most: int) -> Any:
        import tokenizers

        if most not in self._tokenisers:
            own: Any = tokenizers.Tokenizer.from_str(self._json)
            if hasattr(own, "compile"):
                own.padding, own.truncation = None, tokenizers.Truncation(most)
                own = own.compile()
            else:  # before its version 1, which other packages still ask for
                own.no_padding()
                own.enable_truncation(most)
            self._tokenisers[most] = own
        return self._tokenisers[most]

    def vectors(self, ids: np.ndarray, pooling: Sequence[str]) -> np.ndarray:
        given = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.broadcast_to(np.arange(ids.shape[1]), ids.shape),
        }
        inputs = {
            x.name: given[x.name].astype(np.int32 if "int32" in x.type else np.int64)
            for x in self._session.get_inputs()
            if x.name in given
        }
        out = self._session.run([self.output], inputs)[0].astype(np.float32, copy=False)
        out = out if out.ndim == 2 else np.hstack([_pooled(out, name) for name in pooling])
        lengths = np.linalg.norm(out, axis=1, keepdims=True)
        return np.nan_to_num(out / np.where(lengths, lengths, 1)).astype(np.float32)


@functools.lru_cache(2)
def _opened(stamped: tuple[tuple[Path, int, int], ...]) -> tuple[list[str], Callable[[], _Network]]:
    paths = [path for path, _, _ in stamped]
    digests = list(map(encoder_files.digest, paths))
    # The checksum of a model of format 3 has only the outside weights named like the graph.
    alike = [k < 2 or x.match(f"{paths[1].name}[._]data*") for k, x in enumerate(paths)]
    lists = digests, itertools.compress(digests, alike)
    checksums = [hashlib.sha256(b"".join(each)).hexdigest() for each in lists]
    return checksums, functools.cache(lambda: _Network(*paths[:2]))


def _open(folder: Path, name: str) -> tuple[list[str], Callable[[], _Network]]:
    """Return its checksums, and the network on demand. A process reads unchanged files once."""
    weights = encoder_files.weights_in(folder, name)
    paths = folder / encoder_files.TOKENISER, weights, *encoder_files.graph_of(weights).files
    if lacking := [path for path in paths if not path.is_file()]:
        raise InputError(f"the encoder {name!r} has no {lacking[0].name}; copy its whole folder")
    return _opened(tuple((x, x.stat().st_size, x.stat().st_mtime_ns) for x in paths))


def _cannot_run(name: str, error: Exception) -> InputError:
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return InputError(
        f"the encoder {name!r} does not run ({cause}); fetch it again, or take a sentence encoder "
        "with ONNX weights, such as Xenova/all-MiniLM-L6-v2"
    )


class Cache:
    """The vectors of one run, by their texts' hashes. They go to a temporary file as they grow."""

    def __init__(self, token: str | None = None) -> None:
        self._token, self._lock, self.grows = token or uuid.uuid4().hex, threading.Lock(), True
        self._table = sqlite3.connect("", check_same_thread=False)
        self._table.execute("create table vectors (key blob primary key, vector blob, is_cut)")

    def __reduce__(self) -> tuple[Any, ...]:
        return _cache_of_a_worker, (self._token,)

    def __del__(self) -> None:
        self._table.close()

    def get(self, key: bytes) -> tuple[bytes, bool] | None:
        query = "select vector, is_cut from vectors where key = ?"
        with self._lock:
            return self._table.execute(query, [key]).fetchone()

    def put(self, rows: Iterator[tuple[bytes, bytes, bool]]) -> None:
        with self._lock, writing_temporary("the encoder's vectors"):
            try:
                self._table.executemany("insert or ignore into vectors values (?, ?, ?)", rows)
            except sqlite3.OperationalError as error:
                raise OSError(0, str(error)) from error


@functools.lru_cache(1)
def _cache_of_a_worker(token: str) -> Cache:
    return Cache(token)


@dataclass(frozen=True)
class SentenceEncoder:
    description: EncoderIdentity
    folder: str | None = None  # where it lies now, if not where its name says
    threads: int = 1
    cache: Cache | None = None
    _found: dict[str | None, _Network] = field(default_factory=dict, repr=False)  # by folder
    # One caller at a time has all the threads.
    _turn: Any = field(default_factory=threading.Lock, init=False, repr=False)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SentenceEncoder, (self.description, self.folder, 1, self.cache)

    @staticmethod
    def named(name: str) -> "SentenceEncoder":
        """Open the encoder in this folder or, if there is none, fetch it by this name."""
        encoder_files.check_extra()
        if is_local := os.path.isdir(path := os.path.abspath(os.path.expanduser(name))):
            name = path
        elif os.path.exists(path):
            raise InputError(f"the encoder {name!r} is a file; give the folder of the whole model")
        elif not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise InputError(f"the encoder's folder {name!r} does not exist; check its path")
        folder = Path(path) if is_local else encoder_files.latest(name)
        (checksum, _), _ = _open(folder, name)
        try:
            settings = encoder_files.settings_in(folder)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise _cannot_run(name, error) from error
        revision = None if is_local else folder.name
        encoder = SentenceEncoder(EncoderIdentity(name, revision, checksum, **settings))
        if "logits" in (output := encoder.open().output):
            raise InputError(
                f"the encoder {name!r} gives {output}, as a classifier does, and no vectors; take "
                "a sentence encoder, such as Xenova/all-MiniLM-L6-v2"
            )
        if output != WHOLE:
            encoder_files.check_steps(folder, name, settings["prompt"])
        size = encoder._run([encoder._tokens("a text")[0]]).shape[1]
        return replace(encoder, description=replace(encoder.description, size=size))

    def _place(self) -> Path:
        name, revision = self.description.name, self.description.revision
        if self.folder is None and revision is not None:
            return encoder_files.of_revision(name, revision)
        if not (folder := Path(self.folder or name).expanduser()).is_dir():
            raise InputError(
                f"the encoder's folder {str(folder)!r} does not exist; say where it lies with "
                "--encoder FOLDER, or load(path, encoder=FOLDER)"
            )
        return folder

    def open(self) -> _Network:
        """Find it, and check that it is the one that the model was trained with."""
        with _opening:
            if self.folder not in self._found:
                encoder_files.check_extra()
                own, name = self.description, self.folder or self.description.name
                checksums, network = _open(self._place(), name)
                if own.checksum not in checksums:
                    revision = f" at revision {own.revision}" if own.revision else ""
                    raise InputError(
                        f"the encoder {name!r} is another than the model was trained with, by its "
                        f"checksum; give a copy of {own.name!r}{revision} as it was then "
                        "(--encoder FOLDER), or train again"
                    )
                try:
                    self._found[self.folder] = network()
                except Exception as error:  # ONNX Runtime's kinds have no other base
                    raise _cannot_run(name, error) from error
            return self._found[self.folder]

    def _tokens(self, text: str) -> tuple[list[int], bool]:
        """Return the ids, and whether the text was cut."""
        own, most = self.description, self.description.max_tokens
        start, network = own.prompt + text[: most * _CHARACTERS_A_TOKEN], self.open()
        start = start.lower() if own.lower_case else start
        try:
            is_cut = len(ids := network.tokeniser(most + 1).encode(start).ids) > most
            ids = network.tokeniser(most).encode(start).ids if is_cut else ids
        except Exception as error:
            raise _cannot_run(own.name, error) from error
        return ids, is_cut or len(text) > most * _CHARACTERS_A_TOKEN

    def _run(self, ids: Sequence[Any]) -> np.ndarray:
        network = self.open()
        batches = [[each] for each in ids] if network.mixes_rows else [ids]
        try:
            return np.vstack(
                [network.vectors(np.array(x), self.description.pooling) for x in batches]
            )
        except Exception as error:
            raise _cannot_run(self.description.name, error) from error

    def _encoded(self, texts: Sequence[str]) -> Iterator[tuple[list[int], np.ndarray, list[bool]]]:
        """Yield the places of some texts, their vectors, and whether each was cut."""
        by_length = defaultdict(list)
        for place, (ids, is_cut) in enumerate(map(self._tokens, texts)):
            by_length[len(ids)].append((place, np.array(ids, np.int32), is_cut))
        by_length.pop(0, None)

        def run(batch: list[Any]) -> tuple[list[int], np.ndarray, list[bool]]:
            places, ids, cuts = map(list, zip(*batch, strict=True))
            return places, self._run(ids), cuts

        calls = [
            functools.partial(run, alike[start : start + step])
            for length, alike in sorted(by_length.items(), reverse=True)
            for step in [-(-_TOKENS_A_BATCH // length)]
            for start in range(0, len(alike), step)
        ]
        return as_they_end(calls, min(self.threads, len(calls)) or 1, lambda: None)

    def encode(
        self, texts: Sequence[str], advance: Callable[[int], object] = bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Encode texts. Return the vectors, and which texts were cut. A blank text has zeros.
        `advance` is told how many more are done."""
        vectors = np.zeros((len(texts), self.description.size), np.float32)
        cuts, rows = np.zeros(len(texts), bool), defaultdict(list)
        for row, text in enumerate(texts):
            rows[text.strip()].append(row)
        advance(len(rows.pop("", ())))
        with self._turn:
            keys = {text: hashlib.sha256(text.encode()).digest()[:16] for text in rows}
            for text, key in keys.items() if (cache := self.cache) else ():
                if cache and (found := cache.get(key)):
                    own = rows.pop(text)
                    vectors[own], cuts[own] = np.frombuffer(found[0], np.float32), found[1]
                    advance(len(own))
            left = list(rows)
            for start in range(0, len(left), _TEXTS_AT_ONCE):
                some = left[start : start + _TEXTS_AT_ONCE]
                for places, made, are_cut in self._encoded(some):
                    done = list(zip(map(some.__getitem__, places), made, are_cut, strict=True))
                    for text, vector, is_cut in done:
                        vectors[rows[text]], cuts[rows[text]] = vector, is_cut
                    if cache and cache.grows:
                        cache.put((keys[text], x.tobytes(), is_cut) for text, x, is_cut in done)
                    advance(sum(len(rows[text]) for text, _, _ in done))
        return vectors, cuts
