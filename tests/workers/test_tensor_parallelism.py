"""Two ranks, each a process, against one."""

import queue
import socket
import subprocess
import sys
from contextlib import closing

import msgspec
import psutil
import pytest
import torch

from engine_core.config import EngineConfig
from engine_core.errors import StartupError
from tests.engine_core.fakes import Recorder, new_request
from tests.workers.devices import OVERLAPPED
from tests.workers.tiny import save_tiny_model
from workers.build import build_engine
from workers.device import CPU
from workers.parallel.group import Leader, RankLostError

FOLLOWER = """
import sys, msgspec
from workers.build import EngineConfig, Invitation, follow
from workers.device import CPU
follow(*msgspec.json.decode(sys.stdin.read(), type=tuple[EngineConfig, Invitation]), 1, "127.0.0.1", CPU)
"""


@pytest.fixture
def start_pair(tmp_path):
    followers = []

    def start(on_lost, **fields):
        save_tiny_model(tmp_path, attention_bias=True, mlp_bias=True, **fields)
        alone = EngineConfig(model=str(tmp_path), dtype="float32", threads=1, max_num_batched_tokens=32)
        config, leader = msgspec.structs.replace(alone, tensor_parallel_size=2), Leader("127.0.0.1", 2, on_lost)
        with socket.create_connection(("127.0.0.1", leader.invitation.link_port)) as stranger:
            stranger.sendall(bytes(32))
        followers.append(subprocess.Popen([sys.executable, "-c", FOLLOWER], stdin=subprocess.PIPE))
        with followers[-1].stdin as pipe:
            pipe.write(msgspec.json.encode((config, leader.invitation)))
        return alone, build_engine(config, leader, OVERLAPPED), followers[-1]

    yield start
    for follower in followers:
        follower.kill()
        follower.wait()


def assert_same_as_one_rank(alone, engine):
    requests = [
        new_request(range(3, 73), prompt_logprobs=20, max_tokens=1),
        *(new_request([seed + 1] * 9, seed=seed, max_tokens=20) for seed in range(3)),
    ]
    with closing(build_engine(alone, device=CPU)) as single:
        pair = Recorder(engine).run(*requests), Recorder(single).run(*requests)
    assert [output.token_ids for output in pair[0]] == [output.token_ids for output in pair[1]]
    ours, theirs = (torch.tensor([each.top_logprobs for each in outputs[0].prompt_logprobs]) for outputs in pair)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_two_ranks_match_one_stay_on_their_address_and_leave_together(start_pair):
    lost = []
    alone, engine, follower = start_pair(lost.append)
    with closing(engine):
        assert_same_as_one_rank(alone, engine)
        sockets = psutil.Process().net_connections("tcp") + psutil.Process(follower.pid).net_connections("tcp")
        listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}
    assert (follower.wait(20), lost) == (0, [])


def test_ranks_share_a_lone_kv_head_and_a_lost_one_fails_the_engine(start_pair):
    lost = queue.Queue()
    alone, engine, follower = start_pair(lost.put, num_key_value_heads=1)
    with closing(engine):
        assert_same_as_one_rank(alone, engine)
        follower.kill()
        assert "rank on 127.0.0.1 was lost" in lost.get(timeout=10)
        with pytest.raises(RankLostError):
            Recorder(engine).run(new_request([1]))


@pytest.mark.parametrize(("size", "cause"), [(4, "only among 1, 2 ranks"), (2, "ranks started are 1")])
def test_a_size_that_cannot_work_is_refused(tmp_path, size, cause):
    save_tiny_model(tmp_path)
    with pytest.raises(StartupError, match=cause):
        build_engine(EngineConfig(model=str(tmp_path), tensor_parallel_size=size))
