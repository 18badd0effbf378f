"""A finished run, applied to new rows."""
