"""Settings, the run folder, and the entry points of the library."""
