"""Differential privacy: the plan, its ledger, clipping and noise."""
