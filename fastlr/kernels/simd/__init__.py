"""The vector type that kernels are written on."""
