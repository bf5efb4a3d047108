"""Batching, scheduling, precision and validation of a model's forward pass."""
