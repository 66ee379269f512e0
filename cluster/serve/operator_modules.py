"""Lets a replica import the operator's logits processors from the working directory."""

import os
import sys

from engine_core.config import EngineConfig


def allow_operator_modules(config: EngineConfig) -> None:
    """Put the working directory last on the import path, where its files can shadow nothing that is installed."""
    if config.logits_processors and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
