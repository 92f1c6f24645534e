"""What fastlr raises and warns when the cause lies with the input, not with fastlr."""


class InputError(ValueError):
    """Bad data, options or files. The message says what to mend."""


class DataWarning(UserWarning):
    """The data was read, but part of it was skipped or looks like a mistake."""
