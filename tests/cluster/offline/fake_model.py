"""The real engine on a fake executor, behind SmolLM2's real tokenizer."""

from contextlib import contextmanager
from unittest.mock import patch

from tests.cluster.pipeline.scripted import cached_tokenizer_files
from tests.engine_core.fakes import FakeExecutor, fake_engine


@contextmanager
def faked(**options):
    """While it lasts, each model that is loaded runs on the executor that this yields."""
    executor = FakeExecutor(**options)

    def build(config):
        executor.config = config
        return fake_engine(executor, max_num_seqs=config.max_num_seqs, max_waiting_requests=config.max_waiting_requests)

    with (
        patch("cluster.offline.server._build_engine", build),
        patch("cluster.pipeline.model.read_tokenizer_files", cached_tokenizer_files),
    ):
        yield executor
