"""The solvers, each beside its kernel, and the certificate. docs/method.md has the mathematics."""
