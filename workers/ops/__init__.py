"""The operations that models and the sampler are written over, and their implementations."""
