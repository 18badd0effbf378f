"""The stages of a run. Each has its own settings, releases and result."""
