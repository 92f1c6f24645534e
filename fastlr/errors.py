"""What fastlr raises and warns when the cause lies with the input, not with fastlr."""


class InputError(ValueError):
    """Bad data, options or files. The message says what to mend."""


class DataWarning(UserWarning):
    """The data was read, but part of it was skipped or looks like a mistake."""


def missing_extra(purpose: str, extra: str) -> InputError:
    return InputError(
        f'{purpose} needs an extra: run pip install ".[{extra}]" in the fastlr checkout'
    )
