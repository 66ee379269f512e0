import pytest

from engine_core.config import EngineConfig
from engine_core.errors import StartupError
from workers.sizing import size_pool


def size(**config):
    """For a model of 8,192 positions, with memory for 1,600 tokens by default and 4,800 at most."""
    return size_pool(EngineConfig(model="m", **config), 8192, 1000, 1_600_000, 4_800_000)


def test_an_unset_context_shrinks_to_fit_the_pool():
    assert size() == (100, 1600)
    assert size(kv_cache_tokens=320) == (20, 320)


def test_an_unset_pool_grows_to_fit_the_context():
    assert size(max_model_len=3200) == (200, 3200)


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"max_model_len": 9000}, "at most 8192"),
        ({"max_model_len": 8000}, "at most 4800"),
        ({"kv_cache_tokens": 8000}, "at most 4800"),
        ({"max_model_len": 400, "kv_cache_tokens": 320}, "at most 320, or kv_cache_tokens to at least 400"),
    ],
)
def test_a_setting_that_cannot_work_says_what_would(config, remedy):
    with pytest.raises(StartupError, match=remedy):
        size(**config)
