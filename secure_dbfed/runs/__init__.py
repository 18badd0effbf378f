"""What a user can do: train, resume, sweep, adapt, and put a finished run to use."""
