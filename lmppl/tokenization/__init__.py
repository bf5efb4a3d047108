"""Tokenizers, and the segmentation of long documents for them."""
