import pytest
import torch

from sampling.grammar.compiler import GrammarCompiler
from sampling.processors.registry import ProcessorRegistry
from sampling.sampler import Sampler
from tests.sampling.harness import TOKENIZER, VOCAB_SIZE, RecordingKernels, Stream, step
from tests.sampling.operators import PATHS


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    TOKENIZER.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def grammars(tokenizer_folder):
    compiler = GrammarCompiler(tokenizer_folder, VOCAB_SIZE)
    yield compiler
    compiler.close()


@pytest.fixture(scope="session")
def registry():
    return ProcessorRegistry(PATHS)


@pytest.fixture
def kernels():
    return RecordingKernels()


@pytest.fixture
def sampler(kernels, registry, grammars):
    return Sampler(kernels, VOCAB_SIZE, registry, grammars)


@pytest.fixture
def edited(sampler, kernels):
    """The logits that a request's next token is drawn from."""

    def edit(request, logits=None):
        stream = Stream(sampler, request)
        step([stream], model=lambda history: torch.zeros(VOCAB_SIZE) if logits is None else logits)
        assert stream.last.failure is None
        return kernels.last_logits

    return edit


@pytest.fixture
def banned(edited):
    return lambda request: set(edited(request).isneginf().nonzero().flatten().tolist())
