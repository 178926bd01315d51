"""A run: its settings, metadata and training history, and writing and reading its directory."""
