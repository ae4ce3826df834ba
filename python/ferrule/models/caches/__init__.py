"""KV caches that are written in place, dense or in pages."""
