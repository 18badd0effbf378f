"""An audit in words: its findings, its summary, and both in the terminal."""
