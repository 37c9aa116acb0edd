"""Estimating a run's memory before the model loads, and warning if its devices are too small."""
