"""Running a model over files, for `predict` and `filter`."""
