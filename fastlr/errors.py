"""What fastlr raises and warns when the cause lies with the input, not with fastlr; and how it
shows what came from the input."""

import re
import warnings
from collections.abc import Mapping, Sequence

CONTROL = "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]"
_UNPRINTABLE = re.compile(f"{CONTROL}|[\ud800-\udfff]")
_MOST_WARNINGS = 50  # at once; a wide table may have one for each column


class InputError(ValueError):
    """Bad data, options or files. The message says what to mend."""


class BadRow(InputError):
    """A row that cannot be parsed. `line` counts within its source, and `row` within its part."""

    def __init__(self, message: str, problem: str = "", line: int = 0, row: int = 0) -> None:
        super().__init__(message)
        self.problem, self.line, self.row = problem, line, row


class BadVector(BadRow):
    """A vector that does not fit the model. Whoever has counted the earlier rows can name it."""


class DataWarning(UserWarning):
    """The data was read, but part of it was skipped or looks like a mistake."""


def printable(value: object) -> str:
    """Return text with control characters escaped as in JSON, so that a terminal does not obey
    them."""
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", str(value))


def missing_extra(purpose: str, extra: str) -> InputError:
    return InputError(
        f'{purpose} needs an extra: run pip install ".[{extra}]" in the fastlr checkout'
    )


def warn_of(notes: Mapping[str, int]) -> None:
    """Warn of each note. Its message has {} for its count."""
    messages = [text.replace("{}", f"{count:,}", 1) for text, count in notes.items() if count]
    if more := messages[_MOST_WARNINGS:]:
        messages[_MOST_WARNINGS:] = [f"there are {len(more):,} more warnings like those"]
    for message in messages:
        warnings.warn(message, DataWarning, stacklevel=3)


def some_of(names: Sequence[str], most: int, joint: str = ", ") -> str:
    """List the names, or the first of them and how many more there are."""
    if len(names) <= most:
        return joint.join(names)
    return f"{', '.join(names[:most])} and {len(names) - most:,} more"
