"""Clipping the gradient of each row, by one of several engines behind one contract."""
