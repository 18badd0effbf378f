"""Rebuild a client's rows from its update. Only `scoring` and `display` ever see the truth."""
