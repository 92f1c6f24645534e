"""Cross-validation, and the label audit that is built on it."""
