"""Turns kernel source into machine code. Imported only when the disk cache has no answer."""
