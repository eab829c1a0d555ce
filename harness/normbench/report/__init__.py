"""Says what a run found. Its tables are built once, for the terminal, Markdown and HTML."""
