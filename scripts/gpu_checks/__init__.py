"""The parts of `check_gpu.py`. A check takes a `Bench` and returns its figures, or raises `Failed` or `Skipped`."""
