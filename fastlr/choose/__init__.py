"""Choosing the kinds of the columns and the features, on a sample."""
