"""Descriptions: what the user asked for, and what a model knows. Nothing here computes."""
