"""The classic activations."""
