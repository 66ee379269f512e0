"""The OpenAI dialect: chat and text completions."""
