"""What the runs of a sweep show together, worked out from their reports alone."""
