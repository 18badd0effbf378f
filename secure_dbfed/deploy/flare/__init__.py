"""NVIDIA FLARE as the transport. Some of this is its private API, hence the exact pin."""
