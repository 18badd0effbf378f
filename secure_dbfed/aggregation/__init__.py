"""How sites' arrays are sealed, summed and opened."""
