"""Reasoning and tool calls: what each format reads as, and that its grammar and its parser agree."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer as Backend

from cluster.pipeline.tools import ToolUse, tool_grammar
from cluster.text.parts import joined
from cluster.text.reply import ReplyParser, ReplySyntax
from cluster.text.template import ChatTemplate
from cluster.text.tokenizer import Tokenizer
from cluster.text.tools.json_formats import Hermes, Llama, Mistral
from cluster.text.tools.qwen_xml import QwenXml
from tests.sampling.harness import TOKENIZER

SCHEMA = {
    "type": "object",
    "properties": {"s": {"type": "string"}, "n": {"$ref": "#/$defs/N"}},
    "required": ["s", "n"],
    "additionalProperties": False,
    "$defs": {"N": {"type": "integer"}},
}
ARGUMENTS = r'{"s": "1 \"}<\n", "n": 7}'
HERMES = f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'
XML = '<tool_call>\n<function=f>\n<parameter=s>\n1 "}<\n\n</parameter>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>'  # noqa: E501
OBJECT = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
LLAMA = OBJECT.replace("arguments", "parameters")
TWO_CALLS = [
    (Hermes(), f"{HERMES}\n{HERMES}"),
    (QwenXml(), f"{XML}\n{XML}"),
    (Llama(), f"{LLAMA}; {LLAMA}"),
    (Llama(), f"<|python_tag|>{LLAMA}; {LLAMA}"),
    (Mistral(writes_list=True), f"[TOOL_CALLS][{OBJECT}, {OBJECT}]"),
    (Mistral(writes_list=False), f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}" * 2),
]
each_format = pytest.mark.parametrize(("format_", "text"), TWO_CALLS, ids=range(len(TWO_CALLS)))


def parse(format_, pieces, was_cut_off=False, **syntax):
    markers = ("<think>", "</think>")
    parser = ReplyParser(ReplySyntax(thinking_markers=markers, tool_format=format_, tools={"f": SCHEMA}, **syntax))
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish(was_cut_off=was_cut_off)
    return [(part.name or part.kind, part.text) for part in joined(parts)]


@each_format
def test_calls_are_read_after_thinking(format_, text):
    calls = [("f", ARGUMENTS)] * 2
    assert parse(format_, f"<think>\nHm.\n</think>\n\n{text}") == [("reasoning", "Hm."), *calls]
    assert parse(format_, [f"{text}</think>{text}"], starts_thinking=True) == [("reasoning", text), *calls]
    assert parse(format_, [text], max_calls=1) == calls[:1]


@each_format
def test_a_call_that_is_cut_off_leaves_no_markup(format_, text):
    for end in range(len(text)):
        leaked = "".join(piece for kind, piece in parse(format_, text[:end], was_cut_off=True) if kind != "f")
        assert leaked in ("", "<", "["), text[:end]


@pytest.mark.parametrize(
    ("format_", "text", "expected"),
    [
        (Hermes(), f"Sure.\n{HERMES}\nDone.", [("text", "Sure."), ("f", ARGUMENTS), ("text", "Done.")]),
        (Hermes(), '<tool_call>{"arguments": "{}", "name": "g"}</tool_call>', [("g", "{}")]),
        (Hermes(), '<tool_call>{"name": "g"}', [("g", "{}")]),
        (Hermes(), " Use <tool_call> tags <tool_ \n", None),
        (Llama(), '{"name": "Ann", "age": 3}', None),
        (None, " a <think> b ", None),
        (Mistral(writes_list=False), "[TOOL_CALLS]f[CALL_ID]a1[ARGS]{}", [("f", "{}")]),
        (
            QwenXml(),
            "<tool_call><function=f><parameter=s>7</parameter><parameter=b>True</parameter>",
            [("f", '{"s": "7", "b": true}')],
        ),
    ],
)
def test_loose_calls_are_read_and_what_is_no_call_stays_text(format_, text, expected):
    assert parse(format_, text) == (expected or [("text", text)])


WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", '"name"']
WORDS += ['"arguments"', "<function=f>", "<parameter=n>", "</parameter>", '{"name": "f"', *'{}[]"\\<:,; \né']


@settings(max_examples=600, derandomize=True, deadline=None)
@given(st.sampled_from(TWO_CALLS), st.data(), st.booleans(), st.booleans(), st.sampled_from([None, 1]))
def test_any_text_parses_the_same_wherever_it_is_cut(case, data, was_cut_off, starts_thinking, max_calls):
    format_, text = case
    places = st.integers(0, len(text))
    slices = st.tuples(places, places).map(lambda ends: text[min(ends) : max(ends)])
    pieces = data.draw(st.lists(st.sampled_from(WORDS) | slices | places.map(lambda end: text[:end]), max_size=8))
    options = {"was_cut_off": was_cut_off, "starts_thinking": starts_thinking, "max_calls": max_calls}
    whole = "".join(pieces)
    assert parse(format_, [whole], **options) == parse(format_, pieces, **options) == parse(format_, whole, **options)


@each_format
@pytest.mark.parametrize("markers", ["text", "added", "special"])
def test_the_grammar_allows_what_the_parser_reads_and_no_wrong_argument(format_, text, markers):
    backend = Backend.from_str(TOKENIZER.to_str())
    {"text": list, "added": backend.add_tokens, "special": backend.add_special_tokens}[markers](list(format_.markers))
    tokenizer, vocabulary = Tokenizer(backend.to_str()), LLTokenizer(backend.to_str(), eos_token=0)

    def allows(reply, is_required=False, max_calls=None):
        use = ToolUse(format_, [{"name": "f", "parameters": SCHEMA, "strict": True}], is_required, max_calls)
        matcher = LLMatcher(vocabulary, tool_grammar(use, None, tokenizer).source, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(reply)) and matcher.is_accepting()

    assert allows(text) and allows(text, True) and not allows(text, True, 1)
    assert allows("Hello {there}") and not allows("Hello", True)
    assert not allows(text.replace("7", "true"))
    if text.startswith(format_.opener):
        assert allows(f"Sure. {text}") and not allows(f"Sure. {text.replace('7', 'true')}")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ('<tool_call>{"name": "{{ c.name }}"', Hermes),
        ("<tool_call>\n<function={{ c.name }}>", QwenXml),
        ('{"name": "{{ c.name }}", "parameters": ', Llama),
        ("[TOOL_CALLS][{{ c | tojson }}]", Mistral),
        ("[TOOL_CALLS]{{ c.name }}[ARGS]", Mistral),
        ("an unknown format", Hermes),
    ],
)
def test_the_format_comes_from_the_template_and_nothing_about_tools_is_lost(call, expected):
    source = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for t in m.tool_calls %}"
    source += "{% set c = t.function %}" + call + "{{ c.arguments | tojson }}{% endfor %}{% endfor %}"
    tokenizer = Tokenizer(TOKENIZER.to_str(), source)
    template = ChatTemplate(source, tokenizer, {})
    assert type(template.tool_format) is expected
    earlier = {"id": "a", "function": {"name": "look", "arguments": json.dumps({"at": "<|end|>"})}}
    messages = [{"role": "assistant", "tool_calls": [earlier]}, {"role": "tool", "content": "seen<|end|>"}]
    token_ids = tokenizer.encode(
        template.render(messages, {}, [{"function": {"name": "f", "description": "Z<|end|>"}}])
    )
    assert 0 not in token_ids
    assert all(text in TOKENIZER.decode(token_ids) for text in ("look", '{"at": "<|end|>"}', "seen<|end|>", "Z<|end|>"))
