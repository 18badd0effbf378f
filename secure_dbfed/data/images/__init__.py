"""Images: decoding, the cache, the named sets and tables with a path column."""
