"""The Python around the solvers: classes, epochs, one-vs-all, stopping and the choice of C."""
