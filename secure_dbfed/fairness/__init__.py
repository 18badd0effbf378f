"""Confusion counts and everything that derives from them."""
