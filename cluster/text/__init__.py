"""Text in and out of a model: tokenizer, chat template, decoding, stop strings, reasoning and tool calls."""
