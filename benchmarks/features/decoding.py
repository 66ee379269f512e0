"""What per-request controls cost, and what speculation gains."""

from difflib import SequenceMatcher
from functools import partial
from typing import Any

from benchmarks.features.harness import PROSE, SAMPLED, Bench, chats, fresh_salt, per_second, post, rate, serve
from tests.e2e.servers import Server

_PROCESSORS = [
    {"type": "disallowed_tokens", "token_ids": list(range(1000, 1100))},
    {"type": "thinking_budget", "budget": 1000, "start_token_id": 1, "end_token_id": 10, "newline_token_id": 198},
    {"type": "no_repeat_ngram", "ngram_size": 30, "window_size": 90},
]
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "mood": {"enum": ["calm", "cross"]}},
    "required": ["name", "age", "mood"],
    "additionalProperties": False,
}
# Neither can end within the output's length, so every case generates as many tokens.
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 20}
_STRINGS = {"type": "array", "items": {"type": "string"}, "minItems": 100}
_TOOL = {
    "type": "function",
    "function": {"name": "add_people", "parameters": {"properties": {"people": _PEOPLE}, "required": ["people"]}},
}

_CONTROLS: dict[str, dict[str, Any]] = {
    "plain": {},
    "all three processors": {"logits_processors": _PROCESSORS},
    "JSON schema, objects": {"structured_outputs": {"json": _PEOPLE}},
    "JSON schema, free strings": {"structured_outputs": {"json": _STRINGS}},
    "three penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2},
    "logprobs, top 5": {"logprobs": True, "top_logprobs": 5},
    "a required tool (its prompt is longer)": {"tools": [_TOOL], "tool_choice": "required"},
}


def controls(bench: Bench) -> None:
    with serve("--no-speculation") as server:
        for clients in (1, 32):
            cases = {name: partial(_controlled, server, clients, clients, fields) for name, fields in _CONTROLS.items()}
            cases["n=4"] = partial(_controlled, server, max(1, clients // 4), clients, {"n": 4})
            for case in cases.values() if clients == 1 else ():
                case()  # The first grammar loads its library.
            bench.compare(f"Controls, {clients} clients: output tokens/s", cases)


def constraints(bench: Bench) -> None:
    """The costs that have tight targets, with three times the runs."""
    with serve("--no-speculation") as server:
        cases = {name: partial(_controlled, server, 32, 32, _CONTROLS[name]) for name in list(_CONTROLS)[:4]}
        Bench(3 * bench.repeats).compare("Processors and schemas, 32 clients: output tokens/s", cases)


def _controlled(server: Server, count: int, clients: int, fields: dict[str, Any]) -> float:
    return rate(server, chats(count, **fields), clients)


def speculation(bench: Bench) -> None:
    """Outputs end by themselves here: with `ignore_eos` a small model loops, which would flatter drafts."""
    text = " ".join(PROSE[3000:3350])
    # The model is too small to follow an instruction, so the edit is made for it, at the start of its answer.
    prompt = f"Text:\n{text}\n\nThe same text, with a new first word:\nSimply {' '.join(PROSE[3001:3012])}"
    outputs: list[Any] = []
    with serve("--no-speculation") as plain, serve() as drafting:
        servers = {"off": plain, "on": drafting}
        cases = {state: partial(_rewrite, server, prompt, outputs) for state, server in servers.items()}
        bench.compare("Speculation, one client rewriting a text: output tokens/s, with the prompt's time", cases)
        first = outputs[0]
        likeness = SequenceMatcher(None, text.split(), first["text"].split(), autojunk=False).ratio()
        print(f"  {len(first['token_ids'])} tokens to {first['finish_reason']}, {likeness:.0%} like the original.")
        print(f"  The same in every run: {all(each == first for each in outputs)}")
        cases = {state: partial(_converse, server) for state, server in servers.items()}
        bench.compare("Speculation, 32 clients chatting: output tokens/s", cases)


def _rewrite(server: Server, prompt: str, outputs: list[Any]) -> float:
    def complete() -> int:
        fields = {
            "temperature": 0,
            "max_tokens": 700,
            "stop": "\n",
            "return_token_ids": True,
            "cache_salt": fresh_salt(),
        }
        answer = server.http.post("/v1/completions", json={"prompt": prompt, **fields}).raise_for_status().json()
        outputs.append(answer["choices"][0])
        return len(outputs[-1]["token_ids"])

    return per_second(complete)


def _converse(server: Server) -> float:
    """The seeds make both servers generate the same tokens."""
    fields = {"max_tokens": 128, "stream": True, "stream_options": {"include_usage": True}, "cache_salt": fresh_salt()}
    texts = [f"{' '.join(PROSE[700 * index :][: 50 + 3 * index])}\n\nWhat do you think of this?" for index in range(48)]
    messages = [[{"role": "user", "content": text}] for text in texts]
    posts = [
        post("/v1/chat/completions", messages=each, seed=seed, **fields, **SAMPLED)
        for seed, each in enumerate(messages)
    ]
    return rate(server, posts, 32)
