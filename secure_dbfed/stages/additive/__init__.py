"""The additive model's training: one curve for each column, from a few summed steps."""
