"""The public functions: signatures, documentation and argument checks."""
