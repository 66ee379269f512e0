"""Runs models: loading, operations and their kernels, and the executor that the engine core drives."""
