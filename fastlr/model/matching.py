"""Which of a model's classes a label means, when the two came by different ways."""

import collections
import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from fastlr.parts.labels import composed, label_text

_BOOLEANS = {"true": "1", "false": "0"}


def _loose(name: Any) -> str:
    """The same for 1, "1.0" and True; for "a," as the first release read it, and "a"; for b"a"."""
    text = label_text(name.decode(errors="replace") if isinstance(name, bytes) else name)
    text = text[2:-1] if text.startswith("b'") and text.endswith("'") else text
    text = _BOOLEANS.get(text.lower(), text.rstrip(",;") or text)
    whole, point, fraction = text.partition(".")
    is_whole = point and whole.lstrip("-").isdecimal() and not fraction.strip("0")
    return composed(whole if is_whole else text)


class Matcher:
    def __init__(self, classes: Sequence[Any]) -> None:
        self._classes = classes
        self._exact = {label_text(name): k for k, name in enumerate(classes)}
        self._numeric = all(isinstance(name, int | float) for name in classes)

    @cached_property
    def _unambiguous(self) -> dict[str, int]:
        forms = list(map(_loose, self._classes))
        counts = collections.Counter(forms)
        return {form: k for k, form in enumerate(forms) if counts[form] == 1}

    def place(self, name: Any) -> int:
        """−1 if it is none of them."""
        if (place := self._exact.get(label_text(name))) is not None:
            return place
        with contextlib.suppress(ValueError):
            name = float(label_text(name)) if self._numeric else name
        return self._unambiguous.get(_loose(name), -1)
