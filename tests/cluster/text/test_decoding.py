import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.text.detokenizer import Detokenizer
from cluster.text.stops import StopStrings
from cluster.text.tokenizer import Tokenizer
from engine_core.errors import StartupError
from tests.cluster.pipeline.scripted import VOCAB_SIZE, fresh_model, smollm2_folder

quick = settings(max_examples=200, derandomize=True, deadline=None)


@pytest.fixture(scope="module")
def reference():
    return tokenizers.Tokenizer.from_file(str(smollm2_folder() / "tokenizer.json"))


def decode(tokenizer, token_ids, starts_text=True):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=True, starts_text=starts_text)
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()


def test_every_byte_level_token_has_its_own_bytes(reference):
    tokenizer = fresh_model().tokenizer
    expected = reference.decode_batch([[id_] for id_ in range(VOCAB_SIZE)], skip_special_tokens=False)
    assert [tokenizer.token_bytes(id_).decode(errors="replace") for id_ in range(VOCAB_SIZE)] == expected
    assert len({tokenizer.token_label(id_) for id_ in range(VOCAB_SIZE)}) == VOCAB_SIZE
    assert tokenizer.token_bytes(VOCAB_SIZE) == b""


@quick
@given(st.lists(st.integers(0, 300) | st.integers(0, VOCAB_SIZE - 1)))
def test_any_byte_level_tokens_decode_as_the_library_does(reference, token_ids):
    assert decode(fresh_model().tokenizer, token_ids) == reference.decode(token_ids)


@quick
@given(st.text("ab \né🦈"))
def test_sentencepiece_text_decodes_as_the_library_does(sentencepiece, text):
    token_ids = sentencepiece.encode(text).ids
    tokenizer = Tokenizer(sentencepiece.to_str())
    assert tokenizer.encode(text, add_special_tokens=True) == token_ids
    assert decode(tokenizer, token_ids) == sentencepiece.decode(token_ids)
    assert decode(tokenizer, tokenizer.encode_fragment(text), starts_text=False) == text


def test_a_continuation_keeps_its_leading_space(sentencepiece):
    tokenizer = Tokenizer(sentencepiece.to_str())
    assert decode(tokenizer, tokenizer.encode("ab"), starts_text=False) == " ab"


def test_invalid_bytes_are_not_held_back(sentencepiece):
    detokenizer = Detokenizer(Tokenizer(sentencepiece.to_str()), skip_special_tokens=True, starts_text=False)
    lead_byte = sentencepiece.token_to_id("<0xE2>")
    assert [detokenizer.push(lead_byte) for _ in range(4)] == ["", "\ufffd", "\ufffd", "\ufffd"]


def test_another_kind_of_tokenizer_stops_start_up():
    with pytest.raises(StartupError, match="not supported"):
        Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordPiece({"a": 0})).to_str())


@quick
@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3))
def test_exactly_the_text_that_cannot_be_part_of_a_stop_string_is_released(pieces, stops):
    finder, seen, released = StopStrings(stops, include_stop=False), "", ""
    for piece in pieces:
        seen += piece
        released += finder.push(piece)
        starts = [seen.index(stop) for stop in stops if stop in seen]
        assert finder.found in (stops if starts else [""])
        if starts:
            assert released == seen[: min(starts)]
            return
        held = max(size for stop in stops for size in range(len(stop)) if seen.endswith(stop[:size]))
        assert released == seen[: len(seen) - held]
    assert released + finder.flush() == seen


def test_a_stop_string_that_was_passed_over_does_not_count_later():
    finder = StopStrings(["ab", "abc"], include_stop=False)
    assert finder.push("ab", may_stop=False) + finder.push("x") == "abx"
    assert not finder.found
