"""The only reader of a site's rows, and all that ε rests on beside the clipping engines."""
