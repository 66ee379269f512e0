"""Models, each written once over the operations: what a config describes, its weights, and its forward pass."""
