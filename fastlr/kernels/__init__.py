"""The pieces that compiled loops share. Each loop lies beside its caller, in a `*_kernel.py`."""
