"""The fast path: layouts, the cache, kernels, compiling, and the probe that compares them with the plain path."""
