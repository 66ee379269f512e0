import json

import pytest
from starlette.responses import Response

from cluster.cli.chat_command import _Conversation
from cownose import Client, ContextLengthError
from tests.cluster.cli.terminals import terminal
from tests.cluster.http.serving import wait_until
from tests.cluster.pipeline.scripted import fresh_model, saying, stalling_after

PROMPT = b"\x1b[?2004h"
"""Turns bracketed paste on, as each prompt does."""


def last_prompt(engines, tokenizer):
    return "".join(tokenizer.token_label(id_) for id_ in engines.requests[-1].prompt_token_ids)


@pytest.fixture(scope="module")
def tokenizer():
    return fresh_model().tokenizer


def test_piped_input_is_one_message(tokenizer, cownose, server):
    result = cownose("chat", "Sum up:", "--url", server.url, "--system", "Be brief", input="\ufeffone\r\ntwo\r\n")
    assert (result.exit_code, result.stdout) == (0, "Hello there!\n")
    assert "system\nBe brief" in last_prompt(server.engines, tokenizer)
    assert "user\nSum up:\n\none\ntwo<" in last_prompt(server.engines, tokenizer)


def test_model_text_is_never_control_codes_or_markup(cownose, server):
    server.engines.script = saying("\x1b[2J\x1b]0;title\x07 [bold]a[/bold] \x9b1m\r\n\tb\u202e")
    result = cownose("chat", "Hi", "--url", server.url)
    assert result.stdout == "\\x1b[2J\\x1b]0;title\\x07 [bold]a[/bold] \\x9b1m\n\tb\\u202e\n"


def test_reasoning_is_dimmed_and_kept_out_of_a_pipe(cownose, server):
    def event(**delta):
        choice = {"index": 0, "delta": delta, "finish_reason": None, "logprobs": None}
        chunk = {"object": "chat.completion.chunk", "id": "a", "created": 0, "model": "m", "choices": [choice]}
        return f"data: {json.dumps(chunk)}\n\n"

    body = event(reasoning="Hmm\x07") + event(content="Yes") + "data: [DONE]\n\n"
    server.fault = lambda path: "chat" in path and Response(body)
    assert cownose("chat", "Hi", "--url", server.url).stdout == "Yes\n"
    with terminal("chat", "Hi", "--url", server.url) as (_, type_):
        type_(b"", b"\x1b[2mHmm\\x07\x1b[0m\r\n\r\nYes")


def test_old_turns_make_room_only_for_a_message_that_can_fit(server):
    with Client(server.url) as client:
        conversation = _Conversation(client, {}, None)
        for word in "abc":
            conversation.ask(f" {word}" * 900)
        with pytest.raises(ContextLengthError):
            conversation.ask(" d" * 3000)
    assert [asked[1] for asked, _ in conversation.turns] == ["b", "c"]


def test_ctrl_c_stops_the_reply_and_not_the_chat(tokenizer, server):
    with terminal("chat", "--url", server.url) as (process, type_):
        type_(b"", PROMPT)
        server.engines.script = stalling_after("Once upon")
        type_(b"A story\r", b"upon")
        type_(b"\x03", PROMPT)
        wait_until(lambda: server.engines.aborted)
        server.engines.script = saying("The end")
        type_(b"Go on\r", PROMPT)
        assert "assistant\nOnce upon<" in last_prompt(server.engines, tokenizer)
        type_(b"/retry\r", PROMPT)
        assert last_prompt(server.engines, tokenizer).count("Go on") == 1
        type_(b"/clear\r", PROMPT)
        type_(b"Anew\r", PROMPT)
        assert "story" not in last_prompt(server.engines, tokenizer)
        type_(b"\x04", b"")
        assert process.wait(30) == 0
