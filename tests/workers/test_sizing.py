import pytest

from engine_core.config import EngineConfig
from engine_core.errors import StartupError
from engine_core.trailing import RecurrentState
from workers.sizing import size_caches


def size(**config):
    """For a model of 8,192 positions, with memory for 1,600 tokens by default and 4,800 at most."""
    sizes = size_caches(EngineConfig(model="m", **config), 8192, {None: 16_000}, 1_600_000, 4_800_000)
    return sizes.num_blocks[None], sizes.max_model_len


def test_rows_shrink_until_each_has_room_for_its_recurrent_state():
    sizes = size_caches(EngineConfig(model="m"), 8192, {None: 1000, RecurrentState(): 10_000}, 800_000, 10**7)
    assert (sizes.max_num_seqs, sizes.num_blocks) == (10, {None: 400, RecurrentState(): 40})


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
