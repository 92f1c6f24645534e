"""Solvers: state held in arrays, and one epoch at a time. docs/method.md has the mathematics."""
