"""Triton kernels, each with the torch operation against which `autotune.py` validates and times it."""
