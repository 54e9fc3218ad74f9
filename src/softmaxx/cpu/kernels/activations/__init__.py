"""Elementwise functions, and maxout."""
