from contextlib import suppress

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cownose import Client, CownoseError, ServerError, TransportError
from cownose.calls import Attempts
from cownose.errors import OverloadedError

EVENT = (
    '{"id":"a","created":1,"model":"m","choices":[{"index":0,"text":"é\u2028","finish_reason":null,"logprobs":null}]}'
)
STREAM = f": keep-alive\n\ndata: {EVENT}\n\ndata:{EVENT}\r\n\r\ndata: [DONE]\n\n".encode()


def texts(parts, status=200):
    transport = httpx.MockTransport(lambda request: httpx.Response(status, content=iter(parts)))
    with Client(transport=transport, max_retries=0) as client, client.stream_completion("a") as stream:
        return [event.text for event in stream]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, len(STREAM))).map(sorted))
def test_events_read_the_same_wherever_the_bytes_are_cut(cuts):
    assert texts([STREAM[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]) == ["é\u2028"] * 2


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, len(STREAM)), st.integers(0, 5), st.binary(max_size=5))
def test_a_damaged_stream_gives_events_or_one_of_our_errors(start, length, junk):
    with suppress(CownoseError):
        assert len(texts([STREAM[:start], junk, STREAM[start + length :]])) <= 2


def test_a_stream_that_is_cut_short_is_an_error():
    with pytest.raises(TransportError, match="ended early"):
        texts([STREAM[:-5]])


def test_a_proxys_error_page_is_a_typed_error():
    with pytest.raises(ServerError, match="HTTP 502: <html>"):
        texts([b"<html>"], 502)


def test_a_retry_waits_as_long_as_the_server_asks():
    attempts, error = Attempts(1), OverloadedError("Full.")
    error.retry_after = 7
    with attempts.attempt():
        raise error
    assert 7 <= attempts.delay < 8
