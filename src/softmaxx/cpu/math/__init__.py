"""exp, log and accurate sums on vectors."""
