"""From files to the outputs of `predict` and `filter`."""
