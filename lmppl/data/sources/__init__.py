"""Data sources: local and remote file systems, dataset splits, and the `datasets` library."""
