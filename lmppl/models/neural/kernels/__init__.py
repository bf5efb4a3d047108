"""Tensor operations that replace those of torch or of a model. They know nothing of modules or batches."""
