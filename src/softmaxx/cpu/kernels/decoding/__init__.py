"""Top-k, top-p, min-p, sampling and token statistics."""
