"""Runs of rows in memory: named columns, or CSR features, and all that belongs to a row."""
