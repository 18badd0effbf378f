"""A federation across machines. Only `flare` knows the transport."""
