"""Arrays in, arrays out: each solver turns a lam into the same few numbers."""
