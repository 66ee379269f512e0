"""The HTTP API. A dialect only translates requests into the pipeline, and its deltas out."""
