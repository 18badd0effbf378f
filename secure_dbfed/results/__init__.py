"""From what a run found to its report and its files."""
