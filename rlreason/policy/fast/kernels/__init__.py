"""The four kernels of the fast path, each in a plain form and in one for a GPU. `forms.py` has their interface."""
