"""The Python side of the tokeniser: Unicode, cleaning and hashing."""
