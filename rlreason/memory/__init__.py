"""Estimating a run's memory before the model loads, to choose its cut and to warn if no cut fits."""
