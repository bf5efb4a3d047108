"""Hugging Face checkpoints. The only part of lmppl that imports torch or transformers."""
