from types import SimpleNamespace

import pytest

from cluster.app import build
from cluster.serve.application import check_gpu_requests
from cluster.serve.autoscaling import LOAD, by_load
from cluster.serve.cores import Plan, count_processes
from cluster.serve.log_relay import LogRelay
from cluster.serve.settings import ApplicationArgs, RouterSettings, read_settings
from engine_core.errors import StartupError

ROLES = [{"model": "m", "role": "prefill"}, {"model": "m", "role": "decode"}]


def deployments(args):
    router = build(args)._bound_deployment
    engines = [engine._bound_deployment for model in router.init_args[0] for engine in model.engines]
    return {each.name: each for each in (router, *engines)}


@pytest.mark.parametrize(
    ("models", "names"),
    [
        ([{"model": "a"}], ["Engine"]),
        ([{"model": "a"}, {"model": "x", "served_model_name": "b"}], ["Engine-a", "Engine-b"]),
        (ROLES, ["Engine-prefill", "Engine-decode"]),
        ([*ROLES, {"model": "a"}], ["Engine-m-prefill", "Engine-m-decode", "Engine-a"]),
    ],
)
def test_engine_deployments_are_named_for_their_model_and_role(models, names):
    assert list(deployments({"models": models})) == ["Router", *names]


def test_each_rank_asks_for_a_gpu_and_the_router_for_none():
    found = deployments({"models": [{"model": "m", "tensor_parallel_size": 2}], "device": "gpu"})
    assert found["Engine"].ray_actor_options["num_gpus"] == 1
    assert found["Engine"]._replica_config.placement_group_bundles == [{"GPU": 1}] * 2
    assert not found["Router"].ray_actor_options.get("num_gpus")


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ({"num_replicas": 3}, "need 6 GPUs.* finds 4"),
        ({"autoscaling_config": {"min_replicas": 3}}, "need 6 GPUs"),
        ({"ray_actor_options": {"num_cpus": 4}}, "takes its GPU away"),
    ],
)
def test_a_request_for_gpus_that_cannot_be_met_is_refused(engine, cause):
    args = read_settings({"models": [{"model": "m", "tensor_parallel_size": 2}]}, ApplicationArgs, "")
    check_gpu_requests(args, {"Engine": {"num_replicas": 2}}, 4)
    with pytest.raises(StartupError, match=cause):
        check_gpu_requests(args, {"Engine": engine}, 4)


def test_gpus_that_will_join_later_can_be_waited_for():
    args = {"models": [{"model": "m"}], "wait_for_gpus": True}
    check_gpu_requests(read_settings(args, ApplicationArgs, ""), {}, 0)
    assert deployments(args)["Engine"].ray_actor_options["num_gpus"] == 1


@pytest.mark.parametrize(
    ("plans", "expected"),
    [
        ([Plan(3, 1, ["here", "there", "there"])], 1),
        ([Plan(1, 2, ["here"]), Plan(2, 1, ["here", "there"])], 3),
        ([Plan(6, 1, ["here"])], 3),
    ],
)
def test_the_engines_of_a_node_are_counted_over_all_models_and_ranks(plans, expected):
    assert count_processes(plans, "here", num_nodes=2) == expected


@pytest.mark.parametrize(
    ("loads", "expected"), [({"a": 20, "b": 4, "gone": 99}, 3), ({"a": 0, "b": 0}, 0), ({"a": 0}, 2), ({"a": 40}, 5)]
)
def test_the_engines_load_decides_their_number(loads, expected):
    context = SimpleNamespace(
        aggregated_metrics={LOAD: loads},
        running_replicas=["a", "b"],
        target_num_replicas=2,
        config=SimpleNamespace(target_ongoing_requests=8),
    )
    assert by_load(context)[0] == expected


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "missing required field `models`"),
        ({"modles": []}, "unknown field `modles`"),
        ({"models": [{"model": "m", "max_num_seq": 2}]}, r"unknown field `max_num_seq` - at `\$.models\[0\]`"),
        ({"models": [{"model": "m", "threads": "two"}]}, "threads"),
        ({"models": [{"model": "m"}, {"model": "m"}]}, "same name"),
        ({"models": [{"model": "m", "override_generation_config": {"topk": 2}}]}, "`topk`.*nearest.*`top_k`"),
        ({"models": ROLES[:1]}, "only the role prefill"),
        ({"models": [ROLES[0], ROLES[1] | {"dtype": "float32"}]}, "same `dtype`"),
    ],
)
def test_a_mistake_in_args_is_named(args, cause):
    with pytest.raises(StartupError, match=cause):
        build(args)


@pytest.mark.parametrize("user_config", [{"api_key": "secret"}, {"api_keys": "secret"}, {"api_keys": ["secret\n"]}])
def test_mistyped_keys_are_refused_and_not_echoed(user_config):
    with pytest.raises(StartupError, match="api_key") as caught:
        read_settings(user_config, RouterSettings, "`user_config`")
    assert "secret" not in str(caught.value)


def test_only_replicas_whole_lines_reach_the_console_and_only_as_text(tmp_path, capsys):
    (tmp_path / "worker-1.err").write_text(":job_id:1\n:actor_name:ServeController\nchatter\n")
    replica = tmp_path / "worker-2.err"
    replica.write_text(":job_id:1\n:actor_name:ServeReplica:cownose:Engine\nfirst \x1b[2J\nsec")
    relay = LogRelay(tmp_path)
    relay.relay()
    assert capsys.readouterr().err == "first ?[2J\n"
    replica.write_text(replica.read_text() + "ond\n")
    relay.relay()
    relay.relay()
    assert capsys.readouterr().err == "second\n"
