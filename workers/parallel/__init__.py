"""Tensor parallelism. Each rank loads a narrower model, and wrappers round its weights and operations join them up.

Rank 0 is the engine. Whoever starts it makes a `Leader`, passes that to `build_engine`, and has `follow` called with
its invitation in one more process for each other rank.
"""
