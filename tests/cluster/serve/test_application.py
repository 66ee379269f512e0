from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from cluster.app import build
from cluster.serve.log_relay import LogRelay
from cluster.serve.settings import RouterSettings, read_settings
from engine_core.errors import StartupError

CONFIGS = sorted((Path(__file__).parents[3] / "configs").glob("*.yaml"))


def deployment_names(application):
    router = application._bound_deployment
    return {router.name, *(engine._bound_deployment.name for engine in router.init_args[1])}


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_each_shipped_config_is_valid_and_names_real_deployments(path):
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(path.read_text())).applications
    overrides = {deployment.name: deployment for deployment in application.deployments}
    assert application.import_path == "cluster.app:build"
    assert set(overrides) <= deployment_names(build(application.args))
    assert read_settings(overrides["Router"].user_config, RouterSettings, "").api_keys == frozenset()


def test_with_several_models_each_engine_deployment_has_its_models_name():
    application = build({"models": [{"model": "a"}, {"model": "x", "served_model_name": "b"}]})
    assert deployment_names(application) == {"Router", "Engine-a", "Engine-b"}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "missing required field `models`"),
        ({"modles": []}, "unknown field `modles`"),
        ({"models": [{"model": "m", "max_num_seq": 2}]}, r"unknown field `max_num_seq` - at `\$.models\[0\]`"),
        ({"models": [{"model": "m", "threads": "two"}]}, "threads"),
        ({"models": [{"model": "m"}, {"model": "m"}]}, "same name"),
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
