"""What every backend and device shares: ops, shapes, layouts and constants. It knows no framework and no device."""
