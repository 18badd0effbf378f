"""The leakage audit: attacks on a run's own messages and model, with calibrated verdicts."""
