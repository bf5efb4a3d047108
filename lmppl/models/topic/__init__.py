"""Topic models: fitted by lmppl, loaded from a file, or passed in by the caller."""
