from collections import Counter

from cluster.routing.policy import Candidate, Demand, cheapest, pull_pays
from engine_core.messages import EngineLoad

LONG = Demand(num_tokens=2000)


def choose(demand, *engines):
    """Each engine is a candidate's fields, and `cached`."""
    fields = [{"max_num_seqs": 64, "kv_blocks_total": 10_000, **engine} for engine in engines]
    cached = [each.pop("cached", 0) for each in fields]
    return cheapest(demand, [Candidate(key, **each) for key, each in enumerate(fields)], cached)


def test_a_cached_prefix_outweighs_some_load():
    assert choose(LONG, {}, {"cached": 1984, "requests_ahead": 8}) == 1


def test_a_short_common_prefix_does_not():
    assert choose(LONG, {}, {"cached": 32, "requests_ahead": 1, "tokens_ahead": 1}) == 0


def test_a_long_queue_of_prompts_outweighs_the_cache():
    assert choose(LONG, {}, {"cached": 1984, "requests_ahead": 4, "tokens_ahead": 20_000}) == 0


def test_work_of_worse_priority_only_breaks_ties():
    assert choose(LONG, {"requests_ahead": 1}, {"requests_behind": 500}) == 1
    assert choose(LONG, {"requests_behind": 3}, {"requests_behind": 2}, {"requests_behind": 4}) == 1


def test_no_request_waits_for_a_row_or_for_blocks_while_an_engine_is_idle():
    assert choose(LONG, {}, {"cached": 1984, "requests_ahead": 2, "max_num_seqs": 2}) == 0
    assert choose(LONG, {}, {"cached": 1984, "requests_ahead": 2, "blocks_ahead": 9999}) == 0


def test_when_all_are_full_the_cache_still_counts():
    assert choose(LONG, {"requests_ahead": 64}, {"cached": 1984, "requests_ahead": 80}) == 1


def test_routers_break_ties_alike_whatever_their_order_and_spread_prefixes_evenly():
    candidates = [Candidate(key, 8, 1000) for key in (11, 222, 3333, 44444)]

    def winner(affinity, order):
        return order[cheapest(Demand(100, affinity=affinity * 7919**3), order, [0] * 4)].key

    winners = [winner(affinity, candidates) for affinity in range(400)]
    assert winners == [winner(affinity, candidates[::-1]) for affinity in range(400)]
    assert len(Counter(winners)) == 4 and min(Counter(winners).values()) > 40


def test_blocks_are_pulled_only_when_that_is_sooner():
    slow, fast = EngineLoad(prefill_tokens_per_second=500), EngineLoad(prefill_tokens_per_second=100_000)
    assert pull_pays(1024, 400_000, slow, slow)
    assert not pull_pays(1024, 400_000, fast, fast)
    assert pull_pays(1024, 400_000, EngineLoad(), slow), "a new engine is taken to be like its peer"
    assert not pull_pays(16, 400_000, slow, EngineLoad(step_seconds=0.1))
    assert not pull_pays(1024, 0, slow, slow)
