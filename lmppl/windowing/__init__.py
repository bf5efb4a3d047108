"""Protocols, their sliding windows, and the chunks in which a corpus is scored."""
