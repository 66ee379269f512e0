import enum
import itertools
import json
import re
import threading
from contextlib import closing

import pydantic
import pytest
import torch
from llguidance import LLParserLimits
from msgspec.structs import replace
from tokenizers import Tokenizer

from cownose.sampling import Grammar, Thinking
from sampling.grammar import compiler, constraint
from sampling.grammar.source import MAX_GRAMMAR_BYTES, check_grammar
from tests.sampling.harness import END_THINK, EOS, THINK, TOKENIZER, VOCAB_SIZE, VOCABULARY, model, request, run


def schema(value):
    return Grammar("json", json.dumps(value, separators=(",", ":")))


def generate(sampler, grammar, count=6, **options):
    check_grammar(grammar)
    streams = run(sampler, [request(grammar=grammar, seed=seed, max_tokens=600) for seed in range(count)], **options)
    assert all(stream.last.grammar_ended for stream in streams)
    return streams


def forced(stream):
    return stream.last.forced_token_ids if stream.last else ()


def preferring(token_ids):
    return lambda history: model(history).index_fill(0, torch.tensor(token_ids), 50)


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=6)
    colour: Colour


class Owner(pydantic.BaseModel, extra="forbid"):
    age: int = pydantic.Field(ge=0, le=120)
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)
    favourite: Pet | None = None


def test_output_fits_a_schema_with_references_enums_and_optional_fields(sampler):
    owners = [Owner.model_validate_json(stream.text) for stream in generate(sampler, schema(Owner.model_json_schema()))]
    assert {pet.colour for owner in owners for pet in owner.pets} == set(Colour)


def test_any_object_is_an_object(sampler):
    assert all(isinstance(json.loads(stream.text), dict) for stream in generate(sampler, schema({"type": "object"})))


def test_a_model_that_loves_whitespace_still_ends(sampler):
    grammar = schema({"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2})
    (stream,) = generate(sampler, grammar, 1, model=preferring(VOCABULARY.encode(" \n\t")))
    assert stream.text == "[1, 1]"
    loose = schema({**json.loads(grammar.source), "x-guidance": {"whitespace_pattern": "[ \\n]{1,20}"}})
    (stream,) = generate(sampler, loose, 1, model=preferring(VOCABULARY.encode("\n")))
    assert json.loads(stream.text) == [1, 1] and "\n" * 20 in stream.text and "\n" * 21 not in stream.text


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (Grammar("regex", r"\d{3}/[a-c]é"), "[0-9]{3}/[a-c]é"),
        (Grammar("choice", json.dumps(["a.", 'a."b', "😀\n", "\\"])), 'a\\.|a\\."b|😀\n|\\\\'),
        (Grammar("choice", '[""]'), ""),
        (Grammar("choice", json.dumps([f"x{number}" for number in range(5000)])), r"x\d{1,4}"),
        (Grammar("grammar", 'start: "x" NUMBER\nNUMBER: /[0-9]{2}/'), r"x\d\d"),
        (Grammar("grammar", '?start: "x" | "y"'), "x|y"),
        (Grammar("grammar", '\ufeffroot ::= pair "!"\r\n\r\npair ::= [a-c]{2}\r\n'), "[a-c]{2}!"),
        (Grammar("grammar", '# A comment.\nroot ::= "(" root ")" | "a"'), r"\(*a\)*"),
    ],
    ids=range(8),
)
def test_output_matches(sampler, grammar, pattern):
    assert all(re.fullmatch(pattern, stream.text) for stream in generate(sampler, grammar))


def test_forced_tokens_are_drafts_that_save_steps(sampler):
    grammar = schema(Pet.model_json_schema())
    for slow, fast in zip(generate(sampler, grammar), generate(sampler, grammar, drafts=forced), strict=True):
        assert fast.output == slow.output
        assert fast.steps < slow.steps - 10


@pytest.mark.parametrize("eos", EOS)
def test_a_grammar_beats_min_tokens_and_ignore_eos_with_any_end_token(sampler, eos):
    each = request(grammar=Grammar("regex", "xy"), min_tokens=10, ignore_eos=True)
    (stream,) = run(sampler, [each], model=preferring([eos]))
    assert stream.output == [*VOCABULARY.encode("xy"), eos] and stream.last.grammar_ended


def test_min_tokens_holds_while_the_grammar_can_go_on(sampler):
    (stream,) = run(sampler, [request(grammar=Grammar("regex", "x+"), min_tokens=4)], model=preferring(EOS))
    assert stream.text == "xxxx" and stream.last.grammar_ended


def test_a_token_forced_against_the_grammar_fails_the_request_and_is_not_sent(sampler, registry):
    specs = registry.validate([{"type": "thinking_budget", "budget": 1}], VOCABULARY)
    (stream,) = run(sampler, [request([THINK], grammar=Grammar("regex", "x{9}"), logits_processors=specs)])
    assert stream.text == "x"
    assert stream.last.failure.kind == "invalid" and "grammar does not allow" in stream.last.failure.message


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (Grammar("regex", "(a"), "regex.*unclosed group"),
        (Grammar("regex", "a" * 5000 + "(?=b)"), "look-around"),
        (Grammar("regex", "a" * (MAX_GRAMMAR_BYTES + 1)), "limit"),
        (Grammar("json", "{"), "JSON schema"),
        (schema({"type": "thing"}), "thing"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (schema({"type": "string", "format": "colour"}), "colour"),
        (schema({"$ref": "#/$defs/missing"}), "missing"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (Grammar("choice", "[]"), "choices"),
        (Grammar("choice", "[1]"), "str"),
        (Grammar("grammar", "start: missing"), "missing"),
        (Grammar("grammar", "root ::= missing"), "missing"),
        (Grammar("grammar", "root ::= " + "(" * 5000), "grammar"),
    ],
    ids=range(15),
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        check_grammar(grammar)
    assert len(str(raised.value)) < 500


@pytest.mark.parametrize("source", ["start: <|no_such_token|>", "start: /[^\\s\\S]/"])
def test_a_grammar_that_the_tokenizer_cannot_meet_is_refused_when_prepared(sampler, source):
    with pytest.raises(ValueError, match="grammar"):
        sampler.prepare(request(grammar=Grammar("grammar", source))).result(30)


def test_the_longest_chain_of_rules_does_not_overflow_the_stack(sampler):
    links = "".join(f"r{index:x}:((r{index + 1:x}))\n" for index in range(8000))
    (stream,) = generate(sampler, Grammar("grammar", f'start: r0\n{links}r{8000:x}: "x"'), 1)
    assert stream.text == "x"


def test_compiled_grammars_are_shared_within_a_tenant(sampler):
    each = request(grammar=Grammar("regex", "a+"))
    first, again, other = (sampler.prepare(r).result(30) for r in (each, each, replace(each, tenant="other")))
    assert first is again and first is not other
    assert sampler.prepare(request()) is None


def test_a_slow_grammar_holds_up_no_other(sampler, monkeypatch):
    slow, release, translate = Grammar("regex", "slow"), threading.Event(), compiler.translate
    monkeypatch.setattr(compiler, "translate", lambda each: (each != slow or release.wait(30)) and translate(each))
    waiting = sampler.prepare(request(grammar=slow))
    assert generate(sampler, Grammar("regex", "quick"), 1)[0].text == "quick"
    assert not waiting.done()
    release.set()
    assert waiting.result(30).eos_token_ids == set(EOS)


def test_a_request_that_breaks_a_shared_lexer_fails_alone(sampler, monkeypatch):
    monkeypatch.setattr(compiler, "LIMITS", LLParserLimits(max_lexer_states=150))
    grammar = Grammar("regex", "x[ab]*a[ab]{12}|y[0-9]{60}")
    x, y, a, b = (VOCABULARY.encode(letter)[0] for letter in "xyab")
    greedy = request(grammar=grammar, max_tokens=500, logit_bias={x: 100, a: 9, b: 9}, min_tokens=500)
    modest = request(grammar=grammar, max_tokens=500, logit_bias={y: 100})
    (alone,) = run(sampler, [replace(modest, tenant="other")])
    failed, beside = run(sampler, [greedy, modest])
    assert failed.last.failure.kind == "invalid" and "lexer" in failed.last.failure.message
    assert len(failed.output) < len(beside.output)
    assert beside.output == alone.output and beside.last.grammar_ended


def test_a_grammar_that_keeps_stalling_the_step_fails_its_request(sampler, monkeypatch):
    monkeypatch.setattr(constraint, "thread_time", itertools.count(step=0.02).__next__)
    slow, plain = run(sampler, [request(grammar=Grammar("regex", "x{99}")), request(ignore_eos=True)])
    assert "too slow" in slow.last.failure.message and len(slow.output) < 6
    assert len(plain.output) == 16


@pytest.mark.parametrize("is_open", [True, False])
def test_a_grammar_starts_after_the_thinking_that_a_budget_ends(sampler, registry, is_open):
    specs = registry.validate([{"type": "thinking_budget", "budget": 3}], VOCABULARY)
    grammar = Grammar("regex", "x{9}", Thinking(THINK, END_THINK, is_open))
    each = request([THINK if is_open else 10], grammar=grammar, logits_processors=specs, max_tokens=30)
    (stream,) = run(sampler, [each], drafts=forced, model=lambda ids: preferring(EOS if THINK in ids else [THINK])(ids))
    assert stream.last.grammar_ended
    assert stream.output[stream.output.index(END_THINK) + 1 : -1] == VOCABULARY.encode("x" * 9)
    (replayed,) = run(sampler, [replace(each, output_token_ids=stream.output[:7])], model=preferring(EOS))
    assert replayed.output[:-1] == stream.output[:-1]


def test_a_model_that_does_not_start_thinking_is_held_to_the_grammar_at_once(sampler):
    each = request(grammar=Grammar("regex", "xy", Thinking(THINK, END_THINK, False)), logit_bias={THINK: -100})
    assert run(sampler, [each])[0].text == "xy"


def test_a_tokenizer_may_add_tokens_that_the_model_has_no_logit_for(tmp_path):
    tokenizer = Tokenizer.from_str(TOKENIZER.to_str())
    tokenizer.add_special_tokens([f"<extra {index}>" for index in range(VOCAB_SIZE + 1 - tokenizer.get_vocab_size())])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with closing(compiler.GrammarCompiler(tmp_path, VOCAB_SIZE)) as grammars:
        assert grammars.compile(Grammar("regex", "x"), EOS).result(30).eos_token_ids == set(EOS)
