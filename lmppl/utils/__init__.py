"""Helpers for arrays, hashing, file I/O, threads and the Hugging Face Hub."""
