"""The report of `adapt`, for the terminal and as a page."""
