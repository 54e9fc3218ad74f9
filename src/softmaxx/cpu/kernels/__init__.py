"""Kernel source. Imported only when the disk cache has no answer."""
