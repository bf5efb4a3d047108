"""Settings, their flags, and job files."""
