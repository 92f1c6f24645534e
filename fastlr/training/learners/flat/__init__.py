"""A weight for each feature and class, fitted by the solvers."""
