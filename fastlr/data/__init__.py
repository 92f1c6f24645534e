"""Rows, labels and texts, and the data sets that hold them in memory or on disk."""
