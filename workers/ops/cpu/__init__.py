"""The CPU kernels, compiled by Numba.

They are batch-invariant: each sum that goes into a token's result runs in one fixed order, whatever else is in the
batch, however the prompt was chunked, and whichever thread computes it.
"""
