import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from sampling.kernels import NO_TOKEN_LEFT, NOT_A_NUMBER, Draw
from tests.workers.devices import TRITON, triton_ops
from workers.ops.cpu.sampling import CpuSampling
from workers.ops.cpu.threads import Team
from workers.ops.reference_sampling import ReferenceSampling

TRUNCATIONS = [
    {},
    {"temperature": 0.5},
    {"temperature": 3.0, "top_k": 7},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.7, "min_p": 0.02},
]


@pytest.fixture(scope="module")
def cpu_kernels():
    team = Team(2)
    yield CpuSampling(team)
    team.close()


@pytest.fixture(params=["cpu", "triton"])
def kernels(request, cpu_kernels):
    if request.param == "triton" and TRITON.is_gpu:
        pytest.skip("these logits are on the CPU; scripts/gpu-check covers the GPU")
    return cpu_kernels if request.param == "cpu" else triton_ops(torch.float32).sampling


def draw(row=0, seed=0, choice=0, position=0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    return Draw(row, seed, choice, position, temperature, top_k, top_p, min_p)


def random_logits(rows, size):
    return torch.randn(rows, size + 3, generator=torch.Generator().manual_seed(size))[:, :size].mul_(2)


def exact_chances(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    chances = (logits.double() / temperature).softmax(0).tolist()
    ranked = sorted((t for t, p in enumerate(chances) if p >= min_p * max(chances)), key=lambda t: -chances[t])
    ranked, kept = ranked[: top_k or None], []
    while ranked[len(kept) :] and sum(chances[t] for t in kept) < top_p * sum(chances[t] for t in ranked):
        kept.append(ranked[len(kept)])
    return np.array([p * (t in kept) for t, p in enumerate(chances)]) / sum(chances[t] for t in kept)


@pytest.mark.parametrize("settings", TRUNCATIONS, ids=str)
@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_frequencies_follow_the_exact_distribution(cpu_kernels, settings, varied):
    logits, count = random_logits(1, 50) / 2, 20_000
    chances = exact_chances(logits[0], **settings)
    draws = [draw(**settings, **{varied: i}) for i in range(count)]
    drawn = np.bincount(cpu_kernels.draw(logits, draws), minlength=50)
    assert not drawn[chances == 0].any()
    assert chisquare(drawn[chances > 0], chances[chances > 0] * count).pvalue > 1e-3


@pytest.mark.parametrize("settings", [*TRUNCATIONS, {"temperature": 0}, {"top_p": 0}, {"temperature": 1e-5}], ids=str)
@pytest.mark.parametrize("size", [33, 4096])
def test_draws_equal_the_reference(kernels, settings, size):
    num_rows = 40 if isinstance(kernels, CpuSampling) else 4  # The interpreter is slow.
    logits = random_logits(num_rows, size)
    logits[::2] = logits[::2].round()  # Many ties.
    logits[::3, 5:30] = -torch.inf
    draws = [draw(row, seed=-row, position=row, **settings) for row in range(num_rows)]
    before = logits.clone()
    assert kernels.draw(logits, draws).tolist() == ReferenceSampling().draw(logits, draws).tolist()
    assert torch.equal(logits, before)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 3, "top_p": 0.5}])
def test_broken_rows_are_reported_and_spoil_no_other(kernels, settings):
    logits = torch.full((4, 35), -torch.inf)
    logits[1, 34], logits[2, 3], logits[3, 34] = torch.nan, torch.inf, -1e30
    draws = [draw(row, **settings) for row in range(4)]
    assert kernels.draw(logits, draws).tolist() == [NO_TOKEN_LEFT, NOT_A_NUMBER, NOT_A_NUMBER, 34]


@pytest.mark.parametrize(("size", "count"), [(5, 20), (1000, 0), (1000, 1), (1001, 20)])
def test_scores_equal_the_reference(kernels, size, count):
    logits = random_logits(9, size).round()
    actual, expected = (each.score(logits, [8, 0, 3], count) for each in (kernels, ReferenceSampling()))
    np.testing.assert_allclose(actual.log_totals, expected.log_totals, rtol=1e-6)
    np.testing.assert_array_equal(actual.top_token_ids, expected.top_token_ids)
    np.testing.assert_array_equal(actual.top_logits, expected.top_logits)


@pytest.mark.parametrize("size", [7, 64, 1001])
def test_masks_equal_the_reference(kernels, size):
    allowed = np.random.default_rng(0).integers(-(2**31), 2**31, (2, -(-size // 32)), np.int32)
    actual, expected = random_logits(3, size), random_logits(3, size)
    kernels.mask(actual, [2, 0], allowed)
    ReferenceSampling().mask(expected, [2, 0], allowed)
    assert torch.equal(actual, expected)
