"""Networks, their objectives, and prediction."""
