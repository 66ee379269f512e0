"""Triton's operations, graph padding, overlap, FP8 and block transfer, through whole engines on tiny models."""

import json
import random
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from cownose.sampling import Grammar
from engine_core.config import EngineConfig
from engine_core.errors import StartupError
from engine_core.executor import Admission, Chunk, StepPlan
from engine_core.messages import Image, Pooling
from sampling.transfer import Download
from tests.engine_core.fakes import Recorder, new_request
from tests.sampling import harness
from tests.workers import test_adapters, test_families, test_pooling
from tests.workers.devices import OVERLAPPED, TILING, TRITON, triton_ops
from tests.workers.operations import CHECKS, fp8_error, recurrence_with_drafts_and_a_shared_block, worst_error
from tests.workers.tiny import SHAPE as TINY_SHAPE
from tests.workers.tiny import relative_error, save_randomized, save_tiny_model
from workers.adapter_files import identify_adapter
from workers.build import build_engine, build_runner
from workers.device import CPU
from workers.fp8 import FP8, Fp8
from workers.gpu_readings import read_gpu
from workers.loading import profile_kv_memory
from workers.models.checkpoint import Checkpoint
from workers.models.decoder import Decoder
from workers.models.spec import read_spec
from workers.ops.gpu import rowwise
from workers.ops.gpu.ops import TritonOps

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 16}
CALLS = []


def record_history(token_ids, logits, args):
    CALLS.append(token_ids)
    logits[len(token_ids) + 4] += 3


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    harness.TOKENIZER.save(str(folder / "tokenizer.json"))
    return folder, save_tiny_model(folder, "qwen3", vocab_size=harness.VOCAB_SIZE, **SHAPE)


def config(folder, **fields):
    return EngineConfig(**{"model": str(folder), "dtype": "float32", "kv_cache_tokens": 1024, "threads": 1, **fields})


def generate(config, device, *requests):
    with closing(build_engine(config, device=device)) as engine:
        return Recorder(engine).run(*requests)


def test_triton_with_graphs_and_overlap_generates_the_reference_tokens(tiny):
    folder, model = tiny
    prompts = [list(range(5, 22)), [7, 8]]
    requests = [new_request(prompt, temperature=0, max_tokens=3) for prompt in prompts]
    outputs = generate(config(folder, max_num_batched_tokens=16), replace(TRITON, max_graph_tokens=4), *requests)
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=3, eos_token_id=None)
        assert prompt + output.token_ids == expected[0].tolist()


@pytest.mark.parametrize(
    "check",
    ["linear, added and normed (38, 70, True)", "infinities left in a block", "experts with a NaN", "adapters"],
)
def test_padding_to_a_graph_changes_no_result(check):
    assert worst_error(CHECKS[check], triton_ops(torch.float32, max_graph_tokens=24)) < 1e-5


def test_recurrence_is_the_same_in_small_tiles_and_padded():
    ops = triton_ops(torch.float32, max_graph_tokens=3, tiling=replace(TILING, values=2048 if TRITON.is_gpu else 512))
    assert worst_error(partial(recurrence_with_drafts_and_a_shared_block, (1, 1, 60, 12, 3)), ops) < 1e-5


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Runs requests on the model in `tmp_path`, on the CPU and through Triton."""
    monkeypatch.setattr("workers.ops.gpu.ops.TritonOps", partial(TritonOps, tiling=replace(TILING, query_rows=64)))

    def numbers(output):
        assert not output.failure
        values = np.frombuffer(output.vector, "<f4") if output.vector else [e.top_logprobs for e in output.logprobs]
        return torch.tensor(values)

    def run(*requests):
        settings = config(tmp_path, max_num_batched_tokens=16, max_num_seqs=2, max_model_len=32)
        outputs = [generate(settings, device, *requests) for device in (replace(TRITON, max_graph_tokens=4), CPU)]
        for ours, expected in zip(*outputs, strict=True):
            assert ours.token_ids == expected.token_ids
            assert relative_error(numbers(ours), numbers(expected)) < 1e-5

    return run


def short_request(length, **fields):
    return new_request(list(range(5, 5 + length)), temperature=0, max_tokens=2, logprobs=5, **fields)


SMALLER = {
    "gemma3": {"sliding_window": 6},
    "qwen3.5": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    },
    "mixtral": {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 30},
    "gpt2": {},
}


@pytest.mark.parametrize("name", SMALLER)
def test_each_family_gives_the_cpus_results(name, tmp_path, compare):
    model_type, fields = (test_families.MODELS | test_families.FOREIGN_MODELS)[name]
    save_tiny_model(tmp_path, model_type, **fields | SMALLER[name] | {"num_attention_heads": 2})
    compare(short_request(17), short_request(2))


def test_an_encoder_gives_the_cpus_vectors(tmp_path, compare):
    test_pooling.save(tmp_path, "bert")
    compare(*(new_request(list(range(5, stop)), pooling=Pooling(2)) for stop in (23, 8)))


def test_an_image_gives_the_cpus_results(tmp_path, compare):
    tower = {"hidden_size": 40, "intermediate_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"model_type": "llama", "pad_token_id": 0, **TINY_SHAPE, "num_hidden_layers": 1}
    fields = AutoConfig.for_model(
        "idefics3", text_config=text, vision_config={"image_size": 16, "patch_size": 4, **tower}
    )
    save_randomized(AutoModelForImageTextToText.from_config(fields), tmp_path)
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "rescale_factor": 1 / 255}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(scaling))
    image = Image(digest=b"a", offset=2, length=4, height=16, width=16, pixels=random.Random(0).randbytes(768))
    compare(short_request(7, images=(image,)))


def test_an_adapter_beside_the_base_model_gives_the_cpus_results(tmp_path, compare):
    base = save_tiny_model(tmp_path, num_hidden_layers=1)
    test_adapters.save_adapter(base, tmp_path / "adapter", r=4, target_modules="all-linear")
    compare(short_request(5, adapter=identify_adapter(str(tmp_path / "adapter"))), short_request(3))


def mixed_requests():
    rng = random.Random(0)
    kinds = [
        {},
        {"temperature": 0},
        {"top_k": 2, "stop_token_ids": tuple(range(10, 40))},
        {"repetition_penalty": 1.5, "temperature": 0.2},
        {"grammar": Grammar("regex", "[a-f]{3}name-name[0-9]{2}")},
        {"logits_processors": ({"type": "no_repeat_ngram", "ngram_size": 2, "window_size": 50},), "temperature": 0},
        {"logprobs": 1, "prompt_logprobs": 1, "max_tokens": 5},
        {"allowed_token_ids": (5,), "bad_token_sequences": ((5, 5, 5),)},
    ]
    common = {"max_tokens": 30, "eos_token_ids": harness.EOS}
    return [
        new_request(rng.choices(range(4, 200), k=rng.randint(1, 40)), id=f"r{seed}", seed=seed, **common | kind)
        for seed, kind in enumerate(kinds * 3)
    ]


def essence(output):
    return output.token_ids, output.logprobs, output.prompt_logprobs, output.finish_reason, output.failure


@pytest.mark.parametrize("seed", range(4))
def test_overlap_changes_no_token_under_drafts_aborts_and_preemption(tiny, seed):
    rng, requests = random.Random(seed), mixed_requests()
    expected = generate(config(tiny[0], speculation=False), CPU, *requests)
    for index, output in enumerate(expected):
        guesses = [token if rng.random() < 0.9 else 4 for token in output.token_ids]
        requests[index] = msgspec.structs.replace(requests[index], predicted_token_ids=guesses)
    tight = config(tiny[0], kv_cache_tokens=192, max_num_seqs=2 + seed, max_num_batched_tokens=24)
    with closing(build_engine(tight, device=OVERLAPPED)) as engine:
        recorder = Recorder(engine)
        recorder.add(*rng.sample(requests, len(requests)))
        for index in range(30):
            recorder.step(rng.randint(1, 6))
            recorder.add(new_request([index + 4] * 20, id=f"urgent{index}", priority=-1, max_tokens=20))
            recorder.step(rng.randint(1, 4))
            engine.abort(f"urgent{index}")
        recorder.run()
    outputs = [recorder.outputs[request.id] for request in requests]
    assert list(map(essence, outputs)) == list(map(essence, expected))
    assert any(event.kind == "preempted" for output in outputs for event in output.events)
    assert sum(output.num_accepted_drafts for output in outputs) > 0


def test_under_overlap_a_callback_sees_each_true_history_once(tiny):
    settings = config(tiny[0], logits_processors={"record": f"{__name__}:record_history"})
    fields = {"logits_processors": ({"type": "record"},), "stop_token_ids": tuple(range(9, 40)), "max_tokens": 99}
    (output,) = generate(settings, OVERLAPPED, new_request([5, 6], **fields))
    assert output.finish_reason == "stop"
    assert [output.token_ids[:count] for count in range(len(output.token_ids))] == CALLS


def prompt_step(token_ids, start, block_ids):
    admission = Admission(0, new_request(token_ids, seed=3), list(token_ids))
    return StepPlan(admissions=[admission], chunks=[Chunk(0, start, len(token_ids), block_ids, samples=True)])


def test_a_plain_step_starts_before_the_last_one_is_read(tiny, monkeypatch):
    (expected,) = generate(config(tiny[0]), CPU, new_request([5, 6, 7], seed=3, max_tokens=2))
    with closing(build_runner(config(tiny[0]), device=OVERLAPPED)[0]) as runner:
        with monkeypatch.context() as patch:
            patch.delattr(Download, "wait")
            first = runner.submit(prompt_step([5, 6, 7], 0, [0]))
            second = runner.submit(StepPlan(chunks=[Chunk(0, 3, 4, samples=True)]))
        assert [*first()[0].token_ids, *second()[0].token_ids] == expected.token_ids


@pytest.mark.parametrize("device", [CPU, replace(TRITON, max_graph_tokens=0)], ids=["cpu", "triton"])
def test_blocks_move_between_runners(tiny, device):
    prompt = list(range(4, 37))
    source, target = (build_runner(config(tiny[0], max_num_seqs=1), device=device)[0] for _ in range(2))
    with closing(source), closing(target):
        wait = source.submit(prompt_step(prompt, 0, [3, 1, 2]))
        data = source.read_blocks([3, 1])
        target.write_blocks([7, 5], data)
        assert target.read_blocks([5]) == data[len(data) // 2 :] != bytes(len(data) // 2)
        assert target.submit(prompt_step(prompt, 32, [7, 5, 0]))() == wait()
        with pytest.raises(ValueError, match="bytes"):
            target.write_blocks([7, 5], data[:-1])
        with pytest.raises(ValueError, match="outside the pool"):
            target.read_blocks([-1])


def test_activations_round_to_fp8_as_torch_does():
    x = (torch.randn(8, 500) * 2.0 ** torch.randint(-16, 2, (8, 500))).to(TRITON.torch_device)
    x[0], x[1, :5] = 0, torch.tensor([448, 17, 19, 2**-10, 3 * 2**-10])  # Ties.
    codes, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty(8, 1)
    rowwise.quantize[1, 1](codes, scales, x, 8, 500, 8, 512)
    assert torch.equal(codes.view(FP8).float(), Fp8.quantize(x).values.float())


def test_an_fp8_product_is_near_the_exact_one():
    assert 1e-2 < fp8_error(triton_ops(torch.float32), 64, 96) < 5e-2


def save_fp8(source, folder, scale_name, scale_of):
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name + scale_name] = scale_of(tensors[name].abs()) / 400
        tensors[name] = (tensors[name] / tensors[name + scale_name]).to(FP8)
    save_file(tensors, folder / "model.safetensors")
    fields = json.loads((source / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(fields))
    return tensors


@pytest.mark.parametrize("scale_of", [torch.amax, lambda each: each.amax(1, keepdim=True)], ids=["tensor", "row"])
def test_an_fp8_checkpoint_loads_as_it_is(tiny, tmp_path, scale_of):
    stored, layer = save_fp8(tiny[0], tmp_path, "_scale", scale_of), "model.layers.0.mlp.up_proj"
    matrix = Checkpoint(tmp_path, is_fp8=True).matrix(layer, 96, 64)
    assert torch.equal(matrix.widen(), stored[f"{layer}.weight"].float() * stored[f"{layer}.weight_scale"])
    with pytest.raises(StartupError, match="FP8 weights need a GPU"):
        build_engine(config(tmp_path), device=CPU)


@torch.no_grad()
def test_fp8_models_stay_near_the_original_and_have_their_own_fingerprints(tiny, tmp_path):
    save_fp8(tiny[0], tmp_path, "_scale_inv", lambda each: each.amax().view(1, 1))
    prompt, device = [5, 6, 7, 8], replace(TRITON, max_graph_tokens=0)
    expected = tiny[1](torch.tensor([prompt])).logits[0].log_softmax(1)[range(3), prompt[1:]]
    fingerprints = {build_runner(config(tiny[0]), device=device)[1].fingerprint}
    for settings in config(tiny[0], quantization="fp8"), config(tmp_path):
        with closing(build_engine(settings, device=device)) as engine:
            (output,) = Recorder(engine).run(new_request(prompt, prompt_logprobs=0, max_tokens=0))
        assert 1e-4 < relative_error(torch.tensor([each.logprob for each in output.prompt_logprobs]), expected) < 0.1
        fingerprints.add(engine.info.fingerprint)
    assert len(fingerprints) == 3


def test_int8_is_refused_on_a_gpu(tiny):
    with pytest.raises(StartupError, match="int8 quantization is for the CPU"):
        build_engine(config(tiny[0], quantization="int8"), device=TRITON)


def test_the_profiling_run_sizes_the_pool_after_the_largest_step(tiny, monkeypatch):
    ops, spec, sizes = triton_ops(torch.float32, max_graph_tokens=1), read_spec(tiny[0]), []
    model, norm = Decoder(spec.body, Checkpoint(tiny[0]), ops), ops.rms_norm
    monkeypatch.setattr(ops, "rms_norm", lambda x, *rest: sizes.append(len(x.data)) or norm(x, *rest))
    monkeypatch.setattr(ops, "kv_memory", lambda: sizes[-1])
    assert (
        profile_kv_memory(config(tiny[0], max_num_batched_tokens=20, max_num_seqs=1), spec.max_positions, model, ops)
        == 20
    )


def test_random_weights_need_only_a_config_and_the_cpu_needs_no_triton(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny[0] / "config.json").read_bytes())
    code = f"""
import sys
from tests.engine_core.fakes import Recorder, new_request
from workers.build import EngineConfig, build_engine
from workers.device import CPU
engine = build_engine(EngineConfig(model={str(tmp_path)!r}, load_format="random", threads=1), device=CPU)
print(len(Recorder(engine).run(new_request([1], max_tokens=5))[0].token_ids), "triton" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["5", "False"]


def test_there_are_readings_only_if_there_is_a_gpu(monkeypatch):
    assert read_gpu() is not None or not TRITON.is_gpu
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert read_gpu() is None
