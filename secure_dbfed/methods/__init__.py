"""The training methods, one paper to a file."""
