import asyncio
import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.offline import LLM, SomeFailedError, StartupError
from cownose import ContextLengthError, CownoseError, ServerError, TransportError, UnavailableError
from engine_core.engine import Engine
from tests.cluster.http.serving import wait_until
from tests.cluster.offline.fake_model import faked
from tests.cluster.pipeline.scripted import HELLO, MODEL, smollm2_folder

SHORT = {"max_tokens": 8, "seed": 1}
ENDLESS = {"max_tokens": 8000}


@pytest.fixture(scope="module")
def loaded():
    with faked(step_seconds=0.001) as executor:
        llm = LLM(smollm2_folder(), max_num_seqs=8, max_waiting_requests=20)
    with llm:
        yield llm, executor


@pytest.fixture
def llm(loaded):
    return loaded[0]


def running(llm):
    return sum(engine.running + engine.waiting for engine in llm.cluster().engines)


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("cownose-")}


def test_more_inputs_than_the_queue_holds_fill_the_engine_and_keep_their_order(loaded):
    llm, executor = loaded
    prompts = [f"Number {index}" for index in range(60)]
    texts = [each.text for each in llm.complete_many(iter(prompts), **SHORT)]
    assert max(len(plan.chunks) for plan in executor.plans) == 8
    assert len(set(texts)) == 60
    assert texts[::20] == [llm.complete(prompt, **SHORT).text for prompt in prompts[::20]]


def test_every_way_to_chat_gives_the_same_text(llm):
    with llm.stream_chat(HELLO, **SHORT) as stream:
        pieces = [chunk.text for chunk in stream]
    assert len(pieces) > 2
    assert [each.text for each in llm.chat_many(["Hello", HELLO], **SHORT)] == ["".join(pieces)] * 2
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: llm.chat(HELLO, **SHORT).text, range(4))) == {"".join(pieces)}


def test_it_works_where_a_loop_is_running(llm):
    async def cell():
        async with llm.aio.stream_chat(HELLO, **SHORT) as stream:
            streamed = await stream.final()
        return {streamed.text, llm.chat(HELLO, **SHORT).text, llm.chat_many([HELLO], **SHORT)[0].text}

    assert len(asyncio.run(cell()) | asyncio.run(cell())) == 1


def test_a_bad_input_loses_no_other(llm):
    with pytest.raises(SomeFailedError, match=r"1 of 3 inputs.*index 1") as caught:
        llm.complete_many(["a", "b " * 9000, "c"], **SHORT)
    assert isinstance(caught.value.results[1], ContextLengthError)
    assert caught.value.results[2].text == llm.complete("c", **SHORT).text


def test_mistakes_in_a_call_are_named(llm):
    with pytest.raises(RuntimeError, match="aio"):
        llm.map(llm.complete, ["a"])
    with pytest.raises(TypeError, match="list of inputs"):
        llm.complete_many("one prompt")
    with pytest.raises(TypeError, match="max_token"):
        llm.chat_many(["a", "b"], max_token=1)


def test_leaving_a_stream_aborts_it(loaded):
    llm, executor = loaded
    with llm.stream_completion("Leave", **ENDLESS) as stream:
        next(stream)
        wait_until(lambda: running(llm) == 1)
    wait_until(lambda: running(llm) == 0)
    assert max(chunk.stop for plan in executor.plans for chunk in plan.chunks) < 4000


@pytest.mark.parametrize("many", [False, True])
def test_ctrl_c_aborts_the_call_and_keeps_the_model(loaded, many):
    llm, executor = loaded

    def interrupt():
        wait_until(lambda: running(llm))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.02, interrupt).start()
        llm.chat_many(["a"] * 50, **ENDLESS) if many else llm.chat(HELLO, **ENDLESS)
    signal.signal(signal.SIGINT, previous)
    wait_until(lambda: running(llm) == 0)
    assert max(chunk.stop for plan in executor.plans for chunk in plan.chunks) < 4000
    assert llm.chat(HELLO, **SHORT).text


def test_closing_ends_open_calls_and_frees_the_engine():
    before = own_threads()
    with faked(step_seconds=0.001), LLM(smollm2_folder()) as llm, ThreadPoolExecutor(2) as threads:
        calls = threads.submit(llm.chat, HELLO, **ENDLESS), threads.submit(llm.chat_many, [HELLO], **ENDLESS)
        wait_until(lambda: running(llm) == 2)
        llm.close()
        assert all(isinstance(call.exception(20), CownoseError) for call in calls)
    assert own_threads() == before
    for call in llm.chat, llm.chat_many:
        with pytest.raises(TransportError, match="closed"):
            call(HELLO)


def test_a_model_that_is_dropped_is_closed():
    before = own_threads()
    with faked():
        LLM(smollm2_folder()).chat(HELLO, **SHORT)
    gc.collect()
    assert own_threads() == before


def test_an_engine_that_fails_hangs_no_call():
    with faked() as executor, LLM(smollm2_folder()) as llm:
        executor.submit = lambda plan: 1 / 0
        with pytest.raises(ServerError, match="ZeroDivisionError"):
            llm.chat(HELLO)
        with pytest.raises(UnavailableError):
            llm.chat(HELLO)


def test_only_deadlines_that_are_given_hold():
    with faked() as executor, LLM(smollm2_folder(), max_request_seconds=5):
        assert (executor.config.max_request_seconds, executor.config.max_queue_seconds) == (5, 1e9)


def test_bad_settings_are_named():
    with pytest.raises(StartupError, match="max_len"):
        LLM(MODEL, max_len=5)
    with pytest.raises(StartupError, match="one device"):
        LLM(MODEL, tensor_parallel_size=2)


def test_smollm2_answers_and_is_freed():
    def engines():
        return weakref.WeakSet(each for each in gc.get_objects() if type(each) is Engine)

    others = list(engines())
    with LLM(smollm2_folder(), kv_cache_tokens=1024) as llm:
        questions = [f"What is the capital of {country}?" for country in ("France", "Japan")]
        first, second = llm.chat_many(questions, temperature=0, max_tokens=12)
        assert "Paris" in first.text and "Tokyo" in second.text
        own = engines() - others
        assert len(own) == 1
    assert not own
