"""Cownose installed outside the checkout, and run from a folder full of the user's own modules."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.e2e.servers import KEY, MODEL, ROOT, Server, Stream, complete, story, wait_until

PROCESSOR = """
import msgspec

class Arguments(msgspec.Struct):
    token_id: int

def always(token_ids, logits, args: Arguments):
    logits[args.token_id] += 1000
"""


def run(*command, **options):
    return subprocess.run([str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True, **options)


def pip(*arguments):
    run(sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments)


def build_wheel(source, folder):
    pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, source)
    [wheel] = folder.glob("*.whl")
    return wheel


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(ROOT, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """A second server. Its environment borrows the dependencies of this one, but cannot see the checkout."""
    environment, home = tmp_path_factory.mktemp("venv"), tmp_path_factory.mktemp("home")
    venv.create(environment, symlinks=True)
    pip("--python", environment / "bin/python", "install", "--no-deps", wheel)
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    found = run(environment / "bin/python", "-c", "import cluster; print(cluster.__file__)", cwd=home).stdout
    assert Path(found.strip()).is_relative_to(packages)

    for name in ("cluster", "workers", "sampling"):
        (home / f"{name}.py").write_text("raise SystemExit('The module of the user was imported.')")
    (home / "mine.py").write_text(PROCESSOR)
    flags = ["--replicas", 2, "--served-model-name", "installed", "--logits-processor", "always=mine:always"]
    with Server(*flags, host="127.0.0.2", bin_folder=environment / "bin", cwd=home) as server:
        yield server.ready()


def test_the_wheel_holds_the_five_packages_and_nothing_else(wheel):
    tops = {name.partition("/")[0] for name in contents(wheel) if ".dist-info/" not in name}
    assert tops == {"cluster", "workers", "sampling", "engine_core", "cownose"}


def test_a_git_url_installs_the_same_files_as_the_wheel(wheel, tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__"))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--no-gpg-sign", "--message", "All"]):
        run(*git, *arguments)
    assert contents(build_wheel(f"git+{repository.as_uri()}", tmp_path)) == contents(wheel)


def test_the_sdk_installs_and_works_alone(server, tmp_path):
    python = tmp_path / "venv/bin/python"
    venv.create(tmp_path / "venv", symlinks=True)
    pip("--python", python, "install", "--constraint", ROOT / "constraints.txt", build_wheel(ROOT / "sdk", tmp_path))
    script = f"""
import importlib.util, cownose
assert not any(map(importlib.util.find_spec, ["torch", "ray", "numpy", "engine_core"]))
print(cownose.Client({server.url!r}, api_key={KEY!r}).models()[0].id)
"""
    assert run(python, "-c", script, cwd=tmp_path).stdout.strip() == MODEL


def test_it_gives_the_checkouts_tokens_and_the_two_servers_never_mix(installed, server):
    assert complete(installed.http, story(10)) == complete(server.http, story(10))
    for _ in range(20):
        assert [one.http.get("/v1/models").json()["data"][0]["id"] for one in (installed, server)] == [
            "installed",
            MODEL,
        ]


def test_a_processor_in_the_working_directory_runs(installed):
    request = story(3, logits_processors=[{"type": "always", "token_id": 504}], return_token_ids=True)
    assert installed.http.post("/v1/completions", json=request).json()["choices"][0]["token_ids"] == [504] * 3


def test_two_engines_share_the_work_and_a_killed_ones_stream_goes_on(installed):
    installed.wait_until_idle()
    doomed, spared = Stream(installed.http, story(150)), Stream(installed.http, story(60))
    engine_id = doomed.response.headers["x-engine-id"]
    assert engine_id != spared.response.headers["x-engine-id"]
    os.kill(next(engine["pid"] for engine in installed.engines() if engine["id"] == engine_id), signal.SIGKILL)
    assert doomed.finish().startswith(spared.finish())
    assert [stream.events[-1]["choices"][0]["finish_reason"] for stream in (doomed, spared)] == ["length", "length"]
    wait_until(lambda: "was lost" in installed.output)


def test_sigterm_lets_open_streams_finish_and_leaves_nothing(installed):
    """This one stops the server, so it comes last."""
    stream = Stream(installed.http, story(300))
    installed.process.terminate()
    stream.finish()
    assert stream.events[-1]["choices"][0]["finish_reason"] == "length"
    assert installed.process.wait(60) == 0
    assert not installed.processes()
