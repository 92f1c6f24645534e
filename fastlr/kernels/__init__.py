"""Compiled loops. They trust their arguments: callers validate first."""
