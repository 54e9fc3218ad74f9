"""Cross-entropy, entropy and KL divergence, each with its gradient."""
