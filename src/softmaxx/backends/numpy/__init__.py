"""NumPy arrays, masked arrays and plain Python containers."""
