"""What fastlr raises and warns when the cause lies with the input, not with fastlr."""

import warnings
from collections.abc import Mapping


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
    for message, count in notes.items():
        if count:
            warnings.warn(message.replace("{}", f"{count:,}", 1), DataWarning, stacklevel=3)
