"""A model in this process, with no Ray and no socket; and batch files, run on it or on a cluster."""

from cluster.offline.llm import LLM, SomeFailedError
from engine_core.errors import StartupError

__all__ = ["LLM", "SomeFailedError", "StartupError"]
