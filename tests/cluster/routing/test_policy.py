from cluster.routing.policy import Candidate, least_loaded
from engine_core.messages import EngineInfo, EngineLoad


def candidate(rows=8, **load):
    info = EngineInfo(fingerprint=b"", vocab_size=1, max_model_len=1, max_num_seqs=rows, kv_blocks_total=1)
    return Candidate(info, EngineLoad(**load))


def test_running_and_waiting_requests_both_count():
    assert least_loaded([candidate(running=2, waiting=2), candidate(running=3), candidate(waiting=4)]) == 1


def test_a_larger_engine_takes_more():
    assert least_loaded([candidate(rows=4, running=2), candidate(rows=16, running=4)]) == 1


def test_uncomputed_tokens_break_a_tie():
    assert least_loaded([candidate(running=1, pending_tokens=900), candidate(running=1, pending_tokens=1)]) == 1
