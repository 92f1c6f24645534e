"""Telling from the start of a file how to read it."""
