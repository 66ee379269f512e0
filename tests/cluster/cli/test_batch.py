import codecs
import fcntl
import gzip
import json
from itertools import count

import pytest
from starlette.responses import Response

from cluster.offline import batch_input
from tests.cluster.offline.fake_model import faked
from tests.cluster.pipeline.scripted import HELLO, failed, saying, smollm2_folder


def line(custom_id, url="/v1/chat/completions", **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body or {"messages": HELLO}}
    return json.dumps(request).encode()


def lines(number):
    return b"".join(line(f"r{index}") + b"\n" for index in range(number))


class Batch:
    def __init__(self, folder, cownose, server):
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self._cownose, self._server = cownose, server

    def run(self, content=None, *flags):
        if content is not None:
            self.source.write_bytes(content)
        return self._cownose("batch", self.source, "-o", self.output, "--url", self._server.url, *flags)

    def records(self):
        return sorted(map(json.loads, self.output.read_bytes().splitlines()), key=lambda record: record["line"])

    def summary(self):
        return [(each["line"], each["custom_id"], each["error"] and each["error"]["code"]) for each in self.records()]


@pytest.fixture
def batch(tmp_path, cownose, server):
    return Batch(tmp_path, cownose, server)


def all_done(number):
    return [(index + 1, f"r{index}", None) for index in range(number)]


def test_any_route_is_answered(batch):
    messages = line("b", "/v1/messages", messages=HELLO, max_tokens=9)
    assert batch.run(b"\n".join([line("a"), messages, line("c", "/tokenize", prompt="Hi")])).exit_code == 0
    chat, message, tokens = (record["response"]["body"] for record in batch.records())
    assert chat["choices"][0]["message"]["content"] == message["content"][0]["text"] == "Hello there!"
    assert tokens["count"] == 1


def test_a_model_loaded_here_takes_the_engine_flags_and_is_kept_full(batch, cownose):
    batch.source.write_bytes(b"\n".join(line(f"r{i}", "/v1/completions", prompt="a", max_tokens=20) for i in range(30)))
    with faked(step_seconds=0.001) as executor:
        flags = "--model", smollm2_folder(), "--max-num-seqs", 4, "--max-waiting-requests", 6
        assert cownose("batch", batch.source, "-o", batch.output, *flags).exit_code == 0
    assert batch.summary() == all_done(30)
    assert max(len(plan.chunks) for plan in executor.plans) == 4


def test_each_bad_line_gets_its_own_record(batch, monkeypatch):
    monkeypatch.setattr(batch_input, "MAX_LINE_BYTES", 1000)
    cases = [
        (line("a"), "a", None),
        (b"{not json", None, "invalid_json"),
        (line("b").replace(b"Hello", b"H\xe9llo"), None, "invalid_encoding"),
        (b'{"url": "/v1/completions", "body": {}}', None, "invalid_request"),
        (line("a"), "a", "duplicate_custom_id"),
        (line("c", "/v1/nothing"), "c", "not_found_error"),
        (line("d", "http://127.0.0.1:1/v1/completions"), "d", "invalid_url"),
        (line("e", "/admin/adapters"), "e", "invalid_url"),
        (line("f", messages=HELLO, stream=True), "f", "invalid_request"),
        (line("g", messages=HELLO, temperature=-1), "g", "invalid_request_error"),
        (line("h", prompt="a" * 3000), None, "request_too_large"),
        (b'{"custom_id": "i", "url": "/tokenize", "body": 3}', "i", "invalid_request"),
        (line("j"), "j", None),
    ]
    assert batch.run(b"\n".join(case[0] for case in cases)).exit_code == 3
    assert batch.summary() == [(number, *case[1:]) for number, case in enumerate(cases, 1)]
    assert all(each["error"]["message"].startswith(f"Line {each['line']}: ") for each in batch.records()[1:-1])


def test_files_as_people_save_them_read_the_same(batch, server):
    assert batch.run(codecs.BOM_UTF8 + lines(3).replace(b"\n", b"\r\n") + b"\r\n \r\n").exit_code == 0
    assert batch.summary() == all_done(3)
    assert batch.run(lines(3)).exit_code == 0
    assert len(server.engines.requests) == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lines(1).decode().encode("utf-16"), "UTF-16"),
        (lines(1).decode().encode("utf-16-be"), "UTF-16"),
        (gzip.compress(lines(1), mtime=0), "compressed"),
        (b"[\n  " + line("a") + b"\n]", "JSON array"),
        (None, "No such file"),
    ],
    ids=range(5),
)
def test_a_file_of_another_kind_is_named(batch, content, cause):
    result = batch.run(content)
    assert result.exit_code == 1 and cause in result.stderr
    assert not batch.output.exists()


def test_it_resumes_wherever_a_write_was_cut(batch, server):
    batch.run(lines(3))
    whole = batch.output.read_bytes()
    first = whole.index(b"\n") + 1
    for size in 0, 3, 40, first - 1, first, first + 1, first + 200, len(whole) - 1, len(whole):
        batch.output.write_bytes(whole[:size])
        server.engines.requests.clear()
        assert batch.run().exit_code == 0
        assert batch.summary() == all_done(3)
        assert len(server.engines.requests) == 3 - whole[:size].count(b"\n")


def test_an_output_that_is_not_this_batchs_is_left_alone(batch):
    batch.run(lines(2))
    own = batch.output.read_bytes()
    cases = [
        (lines(2).replace(b"Hello", b"Other"), own + own[:30], "another input"),
        (lines(1), own, "another input"),
        (lines(2), own.replace(b"SmolLM2", b"Other") + own[:30], "not served now"),
        (lines(2), b"my notes", "not a record"),
        (lines(2), lines(2), "not a record"),
    ]
    for source, output, cause in cases:
        batch.output.write_bytes(output)
        result = batch.run(source)
        assert result.exit_code == 1 and cause in result.stderr
        assert batch.output.read_bytes() == output


def test_the_input_is_never_the_output(batch):
    batch.output.symlink_to(batch.source)
    assert "is the input" in batch.run(lines(1)).stderr
    assert batch.source.read_bytes() == lines(1)


def test_two_batches_cannot_share_an_output(batch):
    with batch.output.open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another batch" in batch.run(lines(1)).stderr


def test_failed_lines_can_be_mended_and_retried(batch, server):
    assert batch.run(lines(1) + b"oops\n").exit_code == 3
    assert batch.run(lines(3), "--retry-failed").exit_code == 0
    assert batch.summary() == all_done(3)
    assert len(server.engines.requests) == 3
    assert len(list(batch.output.parent.iterdir())) == 2


@pytest.mark.parametrize("status", [401, 429, 500, 503])
def test_a_server_that_goes_down_fails_no_line(batch, server, status):
    server.fault = lambda path: len(server.engines.requests) >= 2 and Response("Down", status)
    result = batch.run(lines(5), "--concurrency", 1, "--wait", 0.3)
    assert result.exit_code == 1 and "2 of 5 lines are done" in result.stderr
    assert batch.summary() == all_done(2)
    server.fault = None
    assert batch.run().exit_code == 0
    assert batch.summary() == all_done(5)


def test_a_short_outage_is_waited_out(batch, server):
    calls = count()
    server.fault = lambda path: "chat" in path and next(calls) < 6 and Response("Down", 502)
    assert batch.run(lines(4)).exit_code == 0
    assert batch.summary() == all_done(4)


def test_a_line_that_a_healthy_server_keeps_failing_on_is_recorded(batch, server):
    server.engines.script = lambda each: [failed(each, "internal")] if each.priority else saying("Hi")(each)
    assert batch.run(line("a", messages=HELLO, priority=1) + b"\n" + line("b")).exit_code == 3
    assert batch.summary() == [(1, "a", "internal"), (2, "b", None)]


def test_a_server_that_fails_every_line_is_to_blame(batch, server):
    server.engines.script = lambda each: [failed(each, "internal")]
    assert batch.run(lines(2), "--wait", 0.4).exit_code == 1
    assert batch.summary() == []


def test_flags_that_do_not_go_together_are_refused(batch):
    assert "one of --model" in batch.run(lines(1), "--model", "x").stderr
    assert "--dtype" in batch.run(lines(1), "--dtype", "float32").stderr
