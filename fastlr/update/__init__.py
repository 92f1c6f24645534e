"""Changing a fitted model: more rows, or a new calibration."""
