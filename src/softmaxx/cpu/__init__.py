"""The CPU kernels and what runs them. Imports point down this list: kernels, tiling, math, runtime, compiler."""
