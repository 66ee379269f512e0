"""configs/multi-node.yaml on two nodes. The tests share one cluster, and each leaves it as the next one needs it.

`pytest -s` prints how long the streams stood still after each fault.
"""

import copy
import itertools
import os
import re
import shutil
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from cluster.serve.config_file import POLICY
from tests.e2e.nodes import GPUS, HEAD, URL, WORKER, two_nodes
from tests.e2e.servers import (
    KEY,
    MODEL,
    ROOT,
    START_SECONDS,
    Stream,
    blocks_held_after_leaving,
    client,
    story,
    wait_until,
)
from tests.workers.tiny import save_tiny_model
from workers.download import model_folder

SEEDS = range(16)
LENGTH = 200

# Routers and engines import an operator's processors, so this one can tell what each of them sees. It changes no
# token, but slows the engine, which would otherwise finish a stream before its client had read the start.
WITNESS = """
import os, pathlib, time, msgspec

pathlib.Path(__file__).with_name(f"gpus-{os.getpid()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])

class Arguments(msgspec.Struct):
    pass

def slow(token_ids, logits, args: Arguments):
    time.sleep(0.001)
"""


def on_demand(name, **options):
    """A deployment that costs nothing until a test asks for its model."""
    scaling = {"min_replicas": 0, "max_replicas": 1, "policy": {"policy_function": POLICY}}
    timing = {"metrics_interval_s": 0.5, "look_back_period_s": 1, "upscale_delay_s": 0, "downscale_delay_s": 600}
    return {"name": name, "autoscaling_config": scaling | timing | options}


def entry(config, name):
    return next(each for each in config["applications"][0]["deployments"] if each["name"] == name)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder, vocab_size=49152, max_position_embeddings=8192)
    for path in model_folder(MODEL, weights=False).glob("*token*"):
        shutil.copy(path, folder)
    tiny = {"model": str(folder), "dtype": "float32", "kv_cache_tokens": 16384, "max_model_len": 8192, "threads": 1}
    tiny["logits_processors"] = {"slow": "witness:slow"}

    config = yaml.safe_load((ROOT / "configs/multi-node.yaml").read_text())
    [application] = config["applications"]
    application["args"]["models"] = [
        tiny | {"served_model_name": "main"},
        tiny | {"served_model_name": "pair", "tensor_parallel_size": 2},
        tiny | {"served_model_name": "split", "role": "prefill"},
        tiny | {"served_model_name": "split", "role": "decode"},
    ]
    entry(config, "Router")["user_config"]["api_keys"] = ["first-key"]
    entry(config, "Engine").update(name="Engine-main", num_replicas=1)
    application["deployments"] += [
        on_demand("Engine-pair"),
        on_demand("Engine-split-prefill"),
        on_demand("Engine-split-decode", target_ongoing_requests=2),
    ]
    return config


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as cluster:
        (cluster.folder / "witness.py").write_text(WITNESS)
        yield cluster


def request(seed, model="main", length=LENGTH, **fields):
    return story(length, model=model, seed=seed, temperature=1, return_token_ids=True, **fields)


def token_ids(stream):
    stream.finish()
    assert stream.events[-1].get("choices", [{}])[0].get("finish_reason") == "length", stream.events[-1]
    return [id_ for event in stream.events for choice in event["choices"] for id_ in choice.get("token_ids") or ()]


@pytest.fixture(scope="module")
def undisturbed(cluster):
    with ThreadPoolExecutor(len(SEEDS)) as pool:
        expected = list(pool.map(lambda seed: token_ids(Stream(cluster.http, request(seed))), SEEDS))
    assert {len(each) for each in expected} == {LENGTH} and len(set(map(tuple, expected))) == len(SEEDS)
    return expected


@contextmanager
def streaming(expected, model="main"):
    """Keep one stream open for each of `expected`, and check each that ends. Yields the streams so far."""
    stop, streams = threading.Event(), []

    def keep_asking(seed):
        with client(URL, timeout=START_SECONDS) as http:
            while not stop.is_set():
                streams.append(stream := Stream(http, request(seed, model, logits_processors=[{"type": "slow"}])))
                assert token_ids(stream) == expected[seed]

    with ThreadPoolExecutor(len(expected)) as pool:
        clients = [pool.submit(keep_asking, seed) for seed in range(len(expected))]
        try:
            wait_until(lambda: len(streams) >= len(expected) or any(each.done() for each in clients), START_SECONDS)
            yield streams
        finally:
            stop.set()
        for each in clients:
            each.result()


def strike(streams, engine_ids, fault):
    """Cause a fault while one of these engines is early in a stream. Return the streams that were open."""

    def is_early(stream):
        return stream.response.headers["x-engine-id"] in engine_ids and len(stream.events) < 40 and not stream.ended

    wait_until(lambda: any(map(is_early, streams)), 120)
    struck = [stream for stream in streams if not stream.ended]
    fault()
    return struck


def counts(cluster, name):
    """A counter of `/metrics`, by engine."""
    families = text_string_to_metric_families(cluster.http.get("/metrics").text)
    [family] = [each for each in families if each.name == f"cownose_{name}"]
    return Counter({sample.labels["engine"]: sample.value for sample in family.samples})


@contextmanager
def expecting_more(cluster, name):
    """Equal tokens would prove nothing if no request had moved."""
    before = counts(cluster, name)
    yield
    wait_until(lambda: counts(cluster, name) - before)


def report_stall(name, streams):
    stall = max(later - earlier for stream in streams for earlier, later in itertools.pairwise(stream.times))
    print(f"\nAfter {name}, the longest pause in a stream was {stall:.2f} s.")


def zmq_mechanism(address):
    """What a ZMQ listener names in its greeting, or None for another kind of server."""
    with socket.create_connection(address, 60) as link, link.makefile("rb") as reader:
        if reader.read(1) == b"\xff":
            link.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x01")
            return reader.read(31)[11:].rstrip(b"\0")


def scale_to_zero(cluster, config, *names):
    for name in names:
        entry(config, name)["autoscaling_config"]["downscale_delay_s"] = 0
    cluster.put(config)
    wait_until(lambda: not any(cluster.replicas(name) for name in names), 120)


def test_asking_for_more_gpus_than_exist_is_refused(cluster, config):
    greedy = copy.deepcopy(config)
    entry(greedy, "Engine-main")["num_replicas"] = 9
    cluster.serve(greedy, "run", "--non-blocking", "--address", f"{HEAD}:6379")
    wait_until(lambda: cluster.application()["status"] == "DEPLOY_FAILED", START_SECONDS)
    assert re.search("The engines need 9 GPUs.* Ray finds 8", cluster.application()["message"])


def test_the_corrected_config_serves_and_rotating_a_key_restarts_nothing(cluster, config):
    cluster.put(config)
    [engine] = wait_until(lambda: cluster.engines("main", "first-key"), START_SECONDS)
    [router] = cluster.replicas("Router")
    assert router["node_ip"] == HEAD and not cluster.engines("main")
    assert any(process.name() == "haproxy" for process in cluster.head.processes())

    entry(config, "Router")["user_config"]["api_keys"] = [KEY]
    cluster.put(config)
    assert cluster.wait_for_engines("main", 1)[0]["pid"] == engine["pid"]
    assert [each["pid"] for each in cluster.replicas("Router")] == [router["pid"]]
    assert client(URL, "first-key").get("/cluster").status_code == 401
    assert [model["id"] for model in cluster.http.get("/v1/models").json()["data"]] == ["main", "pair", "split"]
    assert blocks_held_after_leaving(cluster.http, request(0, length=8000)) < 400, "it ran on, towards 500 blocks"


def test_two_ranks_wake_from_zero_match_one_rank_and_outlive_the_loss_of_one(cluster, config):
    def logprobs(model):
        body = request(0, model, 1, echo=True, logprobs=1, prompt="The quick brown fox jumps over the lazy dog. " * 4)
        return cluster.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"][1:]

    assert not cluster.replicas("Engine-pair")
    assert logprobs("pair") == pytest.approx(logprobs("main"), abs=1e-4)

    [engine] = cluster.engines("pair")
    processes = cluster.head.processes() + cluster.worker.processes()
    [rank] = [process for process in processes if process.cmdline()[0].startswith("ray::Rank")]
    expected = [token_ids(Stream(cluster.http, request(seed, "pair"))) for seed in range(4)]
    with expecting_more(cluster, "replays"), streaming(expected, "pair") as streams:
        strike(streams, [engine["id"]], rank.kill)
    cluster.wait_for_engines("pair", 1, other_than=[engine["id"]])
    assert not psutil.pid_exists(engine["pid"])
    scale_to_zero(cluster, config, "Engine-pair")
    wait_until(
        lambda: not any("ray::Rank" in each.name() for each in cluster.head.processes() + cluster.worker.processes())
    )


def test_prefill_and_decode_engines_give_the_same_tokens_and_scale_on_their_load(cluster, config, undisturbed):
    with streaming(undisturbed[:8], "split"):
        cluster.wait_for_engines("split", 2)
        entry(config, "Engine-split-decode")["autoscaling_config"]["max_replicas"] = 2
        cluster.put(config)
        wait_until(lambda: cluster.deployment("Engine-split-decode")["target_num_replicas"] == 2, 120)
    long = {"prompt": "All work and no play. " * 100, "length": 20}
    with expecting_more(cluster, "pulled_blocks"):
        split, whole = (token_ids(Stream(cluster.http, request(0, model, **long))) for model in ("split", "main"))
    assert split == whole
    scale_to_zero(cluster, config, "Engine-split-prefill", "Engine-split-decode")


def test_one_to_three_engines_under_load(cluster, config, undisturbed):
    [first] = cluster.engines("main")
    with streaming(undisturbed[:4]) as streams:
        entry(config, "Engine-main")["num_replicas"] = 3
        cluster.deploy(config)
        engines = cluster.wait_for_engines("main", 3)
        ids = {engine["id"] for engine in engines}
        assert first["id"] in ids and {engine["node"] for engine in engines} == {HEAD, WORKER}
        wait_until(lambda: {stream.response.headers["x-engine-id"] for stream in streams} == ids, 120)


def test_each_engine_sees_a_gpu_of_its_own_and_the_router_none(cluster):
    def gpus(process):
        return (cluster.folder / f"gpus-{process['pid']}").read_text()

    engines = cluster.engines("main")
    assert len(set(map(gpus, engines))) == 3 and all(gpus(engine) in GPUS[engine["node"]] for engine in engines)
    assert [gpus(router) for router in cluster.replicas("Router")] == [""]


def test_the_links_between_nodes_are_encrypted(cluster):
    [router] = cluster.replicas("Router")
    peers = {each.raddr for each in psutil.Process(router["pid"]).net_connections() if each.raddr}
    remote = [zmq_mechanism((WORKER, peer.port)) for peer in peers if peer.ip.endswith(WORKER)]
    assert set(remote) - {None} == {b"CURVE"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_killed_or_frozen_engine_costs_no_token(cluster, undisturbed, number):
    victim = cluster.engines("main")[0]
    with expecting_more(cluster, "replays"), streaming(undisturbed) as streams:
        struck = strike(streams, [victim["id"]], lambda: os.kill(victim["pid"], number))
    report_stall(number.name, struck)
    assert victim["id"] not in [engine["id"] for engine in cluster.engines("main")]
    if number == signal.SIGSTOP:
        with suppress(ProcessLookupError):  # Serve replaces it, but only after three timeouts.
            os.kill(victim["pid"], signal.SIGCONT)


def test_three_engines_to_one_under_load(cluster, config, undisturbed):
    ids, [router] = {engine["id"] for engine in cluster.wait_for_engines("main", 3)}, cluster.replicas("Router")
    with streaming(undisturbed):
        entry(config, "Engine-main")["num_replicas"] = 1
        cluster.deploy(config)
        wait_until(lambda: len(cluster.replicas("Engine-main")) == 1, 120)
    assert cluster.wait_for_engines("main", 1)[0]["id"] in ids
    assert [each["pid"] for each in cluster.replicas("Router")] == [router["pid"]]


def test_a_rolling_update_replaces_every_replica_under_load(cluster, config, undisturbed):
    [engine], [router] = cluster.engines("main"), cluster.replicas("Router")
    with streaming(undisturbed[:2]):
        config["applications"][0]["args"]["models"][0]["kv_cache_tokens"] = 8192
        entry(config, "Engine-main").update(num_replicas=2, max_replicas_per_node=1)
        cluster.put(config)
        engines = cluster.wait_for_engines("main", 2, other_than=[engine["id"]])
        wait_until(lambda: router["pid"] not in [each["pid"] for each in cluster.replicas("Router")], START_SECONDS)
    assert [engine["kv_blocks_total"] for engine in engines] == [512, 512]


def test_the_loss_of_a_node_of_engines_costs_no_token(cluster, undisturbed):
    """This one ends the second node, so it comes last."""
    doomed = [engine["id"] for engine in cluster.wait_for_engines("main", 2) if engine["node"] == WORKER]
    with expecting_more(cluster, "replays"), streaming(undisturbed) as streams:
        struck = strike(streams, doomed, cluster.lose_worker)
    report_stall("the loss of a node", struck)
    assert [engine["node"] for engine in cluster.engines("main")] == [HEAD]
