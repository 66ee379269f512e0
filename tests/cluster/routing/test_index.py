import random
from itertools import takewhile

from cluster.routing.index import BlockIndex
from engine_core.hashing import HASH_BYTES
from engine_core.messages import BlockEvents

A, B, C, D = CHAIN = [bytes([number]) * HASH_BYTES for number in range(4)]


def index_of(**caches):
    index = BlockIndex()
    for engine_id, stored in caches.items():
        index.add(engine_id)
        index.apply(engine_id, BlockEvents(0, stored, is_snapshot=True))
    return index


def test_a_match_ends_at_the_first_block_that_is_missing():
    index = index_of(whole=A + B + C + D, holed=A + C + D, headless=B + C)
    assert index.match(CHAIN) == {"whole": 4, "holed": 1}


def test_missed_events_are_reported_once_and_a_snapshot_heals_them():
    index = index_of(e=A + B)
    assert not index.apply("e", BlockEvents(2, C))
    assert index.apply("e", BlockEvents(3, A))
    assert index.match(CHAIN) == {}
    index.apply("e", BlockEvents(3, A + B + C, is_snapshot=True))
    assert index.apply("e", BlockEvents(4, evicted=C))
    assert index.match(CHAIN) == {"e": 2}


def test_expected_blocks_last_until_every_request_that_brings_them_has_settled():
    index = index_of(e=A)
    index.expect("e", [B, C])
    index.expect("e", [B])
    assert (index.match(CHAIN), index.match(CHAIN, with_expected=False)) == ({"e": 3}, {"e": 1})
    index.settle("e", [B, C])
    assert index.match(CHAIN) == {"e": 2}
    index.settle("e", [B])
    assert index.match(CHAIN) == {"e": 1}


def test_it_agrees_with_plain_sets_as_engines_come_and_go_and_leaks_nothing():
    rng, index, caches = random.Random(0), BlockIndex(), {}
    for _ in range(2000):
        engine_id = f"e{rng.randrange(70)}"
        if engine_id not in caches:
            index.add(engine_id)
            index.apply(engine_id, BlockEvents(0, is_snapshot=True))
            caches[engine_id] = 0, set()
        elif rng.random() < 0.1:
            index.remove(engine_id)
            del caches[engine_id]
        else:
            (number, old), new = caches[engine_id], set(rng.sample(CHAIN, rng.randrange(5)))
            index.apply(engine_id, BlockEvents(number + 1, b"".join(new - old), b"".join(old - new)))
            caches[engine_id] = number + 1, new
        depths = {id_: len(list(takewhile(cache.__contains__, CHAIN))) for id_, (_, cache) in caches.items()}
        assert index.match(CHAIN) == {id_: depth for id_, depth in depths.items() if depth}
    for engine_id in caches:
        index.remove(engine_id)
    assert not len(index)
