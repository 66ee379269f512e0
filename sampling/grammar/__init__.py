"""Structured output: grammars are checked in the router, compiled off the engine's thread, and matched per request."""
