"""Turns logits into tokens: constraints, logits processors, grammars, penalties, the draw and logprobs."""
