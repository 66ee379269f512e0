"""Text in and out of a model: tokenizer, chat template, incremental decoding and stop strings."""
