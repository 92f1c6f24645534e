"""How things run: compiling and caching kernels, threads, and writing files safely."""
