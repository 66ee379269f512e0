"""The names that requests give as `model`: the served models, and the LoRA adapters on them."""
