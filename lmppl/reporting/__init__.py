"""Format results for the terminal, JSON, CSV, Markdown and HTML, escaping user text in each."""
