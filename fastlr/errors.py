"""What fastlr raises and warns when the cause lies with the input, not with fastlr."""

import warnings
from collections.abc import Mapping

_MOST_WARNINGS = 50  # at once; a wide table may have one for each column


class InputError(ValueError):
    """Bad data, options or files. The message says what to mend."""


class DataWarning(UserWarning):
    """The data was read, but part of it was skipped or looks like a mistake."""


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
