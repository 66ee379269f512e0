"""Engines that answer from a script, behind SmolLM2's real tokenizer."""

import asyncio
import json
from functools import cache
from unittest.mock import patch

import msgspec

from cluster.config import ServerConfig
from cluster.pipeline.model import ServedModel
from cluster.routing.interface import EngineStatus, NoEngineError
from cluster.text.tokenizer import read_tokenizer_files
from engine_core.messages import EngineInfo, Event, Failure, NewRequest, RequestOutput, TokenLogprobs
from workers.download import model_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 2
VOCAB_SIZE = 49152
MAX_MODEL_LEN = 2048
HELLO = [{"role": "user", "content": "Hello"}]

cached_tokenizer_files = cache(read_tokenizer_files)


@cache
def smollm2_folder():
    return model_folder(MODEL, weights=False)


def changed_copy(model, folder, files):
    """The model's folder, with these JSON files changed in some fields."""
    for path in model.iterdir():
        if path.name not in files:
            (folder / path.name).symlink_to(path)
    for name, fields in files.items():
        old = json.loads((model / name).read_text()) if (model / name).exists() else {}
        (folder / name).write_text(json.dumps(old | fields))
    return folder


def load_model(engines=None, **config):
    config = ServerConfig(**{"model": str(smollm2_folder()), "served_model_name": MODEL, **config})
    with patch("cluster.pipeline.model.read_tokenizer_files", cached_tokenizer_files):
        return ServedModel(config, engines or ScriptedEngines())


@cache
def _shared_model():
    return load_model()


def fresh_model():
    """The model that most tests share, with new engines."""
    model = _shared_model()
    model.engines = ScriptedEngines()
    return model


def encode(text):
    return _shared_model().tokenizer.encode(text)


def scored(token_id, count):
    """Made-up logprobs, in which the token itself is the likeliest."""
    logprob = -0.1 - token_id / 1e5
    others = [id_ for id_ in range(100, 101 + count) if id_ != token_id]
    return TokenLogprobs(logprob, [token_id, *others][:count], [logprob - rank for rank in range(count)])


def accepted(request):
    return RequestOutput(request.id, events=[Event("queued", 0.0)])


def failed(request, kind):
    return RequestOutput(request.id, finish_reason="error", failure=Failure(kind, f"It was {kind}."))


def generating(token_ids, sizes=()):
    """A script that generates these tokens and then end-of-sequence, in outputs of these sizes and then singly."""

    def script(request):
        sampling = request.sampling
        rest, groups, group_sizes = [*token_ids, EOS][: sampling.max_tokens], [], iter(sizes)
        while rest:
            size = next(group_sizes, 1)
            groups, rest = [*groups, rest[:size]], rest[size:]
        outputs = [RequestOutput(request.id, group) for group in groups or [[]]]
        if sampling.logprobs is not None:
            for output in outputs:
                output.logprobs = [scored(id_, sampling.logprobs) for id_ in output.token_ids]
        if sampling.prompt_logprobs is not None:
            outputs[0].prompt_logprobs = [scored(id_, sampling.prompt_logprobs) for id_ in request.prompt_token_ids[1:]]
        outputs[0].num_cached_tokens = 0
        outputs[-1].finish_reason = "stop" if sampling.max_tokens > len(token_ids) else "length"
        return [accepted(request), *outputs]

    return script


def saying(text):
    return generating(encode(text))


def stalling_after(text):
    """A script that says this, and then neither goes on nor ends."""
    return lambda request: saying(text)(request)[:-1]


class ScriptedSubmission:
    engine_id = "engine-0"

    def __init__(self, engines, requests):
        self._engines = engines
        self._ids = [request.id for request in requests]
        scripts = [engines.script(request) for request in requests]
        self._steps = [
            [script[step] for script in scripts if step < len(script)] for step in range(max(map(len, scripts)))
        ]
        engines.running.update(self._ids)

    async def receive(self):
        await asyncio.sleep(0)
        while self._steps:
            count = self._engines.steps_per_receive
            steps, self._steps = self._steps[:count], self._steps[count:]
            outputs = [output for step in steps for output in step if output.request_id in self._engines.running]
            self._engines.running -= {output.request_id for output in outputs if output.finish_reason}
            if outputs:
                return outputs
        await asyncio.Event().wait()

    def abort(self, request_id):
        if request_id in self._engines.running:
            self._engines.running.remove(request_id)
            self._engines.aborted.append(request_id)

    def close(self):
        for request_id in self._ids:
            self.abort(request_id)


class ScriptedEngines:
    """`script` maps a request to its outputs. A request whose script has no end runs until it is aborted."""

    def __init__(self):
        self.script = lambda request: saying("Hello there!")(request)
        self.steps_per_receive = 1
        self.is_ready = True
        self.requests = []
        self.running = set()
        self.aborted = []
        self.limits = {"vocab_size": VOCAB_SIZE, "max_model_len": MAX_MODEL_LEN}

    async def info(self):
        if not self.is_ready:
            raise NoEngineError("No engine is up.")
        return EngineInfo(fingerprint=b"", max_num_seqs=8, kv_blocks_total=512, **self.limits)

    async def submit(self, requests):
        # A real engine checks every bound when it decodes a request.
        requests = msgspec.msgpack.decode(msgspec.msgpack.encode(requests), type=list[NewRequest])
        self.requests += requests
        return ScriptedSubmission(self, requests)

    def stats(self):
        return {}

    def statuses(self):
        load = {"running": len(self.running), "waiting": 0, "kv_blocks_used": 0, "kv_blocks_total": 512}
        return [EngineStatus(id="engine-0", model=MODEL, node="127.0.0.1", pid=1, state="ready", **load)]
