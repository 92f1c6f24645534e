"""The kernels of label trees."""
