"""Attention that never holds the matrix of scores."""
