"""All of `plan`: what a run would cost and show, from a schema and row counts alone."""
