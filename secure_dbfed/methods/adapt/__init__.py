"""Federated feature disentanglement: the sites' half, and the coordinator's."""
