"""The model types. `registry.py` creates a scorer from a name or an object."""
