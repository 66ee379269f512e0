"""The shipped Serve configs, those that `cownose config` prints, and the mistakes that one can hold."""

from pathlib import Path

import pytest
import typer
import yaml
from ray.serve.config import AutoscalingConfig
from typer.testing import CliRunner

from cluster.app import build
from cluster.cli.config_command import config as config_command
from cluster.serve.config_check import check_file
from cluster.serve.config_file import CONTROLLER_ENVIRONMENT
from engine_core.errors import StartupError

ROOT = Path(__file__).parents[3]
CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))


def run(*arguments):
    app = typer.Typer()
    app.command()(config_command)
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COWNOSE_API_KEY": None, "COWNOSE_ADMIN_KEY": None})


def check(text, folder):
    (path := folder / "config.yaml").write_text(text)
    check_file(path)
    document = yaml.safe_load(text)
    document = yaml.safe_load(document["spec"]["serveConfigV2"]) if "spec" in document else document
    assert document["controller_options"]["runtime_env"]["env_vars"] == CONTROLLER_ENVIRONMENT
    [application] = document["applications"]
    build(application["args"])
    for deployment in application["deployments"]:
        AutoscalingConfig(**deployment.get("autoscaling_config", {}))  # It imports the policy.
    return application


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_each_shipped_config_is_valid_and_none_is_open_to_other_machines(path, tmp_path):
    text = path.read_text()
    if "0.0.0.0" in text:
        with pytest.raises(StartupError, match="set `api_keys`, or `allow_no_api_key: true`"):
            check_file(path)
        check(text.replace("api_keys: []", "allow_no_api_key: true"), tmp_path)
        text = text.replace("api_keys: []", "api_keys: [key]")
    check(text, tmp_path)


def test_the_ray_service_runs_the_dockerfiles_image_with_the_pinned_ray():
    cluster = yaml.safe_load((ROOT / "configs/kuberay.yaml").read_text())["spec"]["rayClusterConfig"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    [image] = {container["image"] for group in groups for container in group["template"]["spec"]["containers"]}
    assert f"docker build -t {image} ." in (ROOT / "Dockerfile").read_text()
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


@pytest.mark.parametrize(
    ("name", "right", "wrong", "cause"),
    [
        (
            "cpu",
            "num_replicas",
            "num_replica",
            r"`num_replica` at `\$.applications\[0\].deployments\[0\]`.*`num_replicas`",
        ),
        ("cpu", "http_options", "http_option", "`http_option`.*`http_options`"),
        ("cpu", "api_keys", "apikeys", "`apikeys`.*`api_keys`"),
        ("cpu", "port: 8000", "port: many", "http_options.port"),
        ("cpu", "name: Engine", "name: Engines", "no deployment Engines.*Router, Engine"),
        ("cpu", "cluster.app:build", "other:app", "No application"),
        ("cpu", "port: 8000", "port: [", "Cannot read"),
        ("autoscaling", "max_num_seqs:", "max_num_seq:", "`max_num_seq`.*`max_num_seqs`"),
        ("autoscaling", "min_replicas", "min_replica", "`min_replica`.*`min_replicas`"),
        ("autoscaling", "policy:\n            policy_function", "#", "Add `policy"),
        ("kuberay", "label_selector", "labelselector", "`labelselector`.*`label_selector`"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(name, right, wrong, cause, tmp_path):
    (path := tmp_path / "config.yaml").write_text((ROOT / f"configs/{name}.yaml").read_text().replace(right, wrong))
    with pytest.raises(StartupError, match=cause) as caught:
        check_file(path)
    assert "\n" not in str(caught.value)


def test_a_config_saved_with_a_bom_and_crlf_is_valid(tmp_path):
    (path := tmp_path / "cpu.yaml").write_text((ROOT / "configs/cpu.yaml").read_text(), "utf-8-sig", newline="\r\n")
    assert run("--check", path).stdout == f"{path} is valid.\n"


def test_the_printed_config_holds_the_flags_that_were_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    flags = ["--replicas", 3, "--dtype", "float32", "--no-speculation", "--host", "0.0.0.0", "--api-key", "007"]
    application = check(run("mine", *flags, "--admin-key", "boss").stdout, tmp_path)
    model = {"model": str(tmp_path / "mine"), "dtype": "float32", "speculation": False, "served_model_name": "mine"}
    assert application["args"] == {"models": [model]}
    assert application["deployments"] == [
        {"name": "Router", "num_replicas": 1, "user_config": {"api_keys": ["007"], "admin_keys": ["boss"]}},
        {"name": "Engine", "num_replicas": 3},
    ]


def test_a_printed_config_can_autoscale_both_roles(tmp_path):
    application = check(run("m", "--replicas", 0, "--max-replicas", 4, "--role", "decode").stdout, tmp_path)
    _, *engines = application["deployments"]
    assert [engine["name"] for engine in engines] == ["Engine-prefill", "Engine-decode"]
    assert [engines[0]["autoscaling_config"][key] for key in ("min_replicas", "max_replicas")] == [0, 4]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--allow-no-api-key"),
        (["--replicas", 0], "--max-replicas"),
        (["--replicas", 3, "--max-replicas", 2], "--max-replicas"),
    ],
)
def test_flags_that_make_no_deployable_config_print_none(flags, cause):
    result = run("m", *flags)
    assert result.exit_code == 1 and cause in result.stderr and not result.stdout
