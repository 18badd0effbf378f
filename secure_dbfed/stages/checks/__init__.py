"""The checks, before the first round, that all sites mean the same by their rows."""
