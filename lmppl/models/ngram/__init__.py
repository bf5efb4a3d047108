"""N-gram models: fitted on training text, or read from a file."""
