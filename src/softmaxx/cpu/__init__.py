"""Kernels for the CPU, and what plans, compiles and runs them."""
