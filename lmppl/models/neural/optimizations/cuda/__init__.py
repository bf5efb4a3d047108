"""Optimizations for CUDA devices."""
