"""An engine's settings. The command line's flags, the YAML keys and the reference page derive from these fields."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

BLOCK_SIZE = 16
"""Tokens in a KV block."""

Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]


class EngineConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(description="A Hugging Face model name, or a folder that holds a model.")]
    revision: Annotated[str | None, Meta(description="The branch, tag or commit of the model on the Hub.")] = None
    dtype: Annotated[
        Literal["bfloat16", "float32"], Meta(description="The precision of the weights and the KV cache.")
    ] = "bfloat16"
    quantization: Annotated[
        Literal["int8", "fp8"] | None,
        Meta(description="Quantize the weights on loading: int8 on the CPU, fp8 on a GPU."),
    ] = None
    load_format: Annotated[
        Literal["safetensors", "random"],
        Meta(description="Where the weights come from. Random ones need only the model's config, and are for timing."),
    ] = "safetensors"
    max_model_len: Annotated[
        Positive | None,
        Meta(description="The most tokens in a prompt and its output. Unset: the model's, shrunk to fit the KV pool."),
    ] = None
    max_num_seqs: Annotated[Positive, Meta(description="The most requests that one engine runs at once.")] = 128
    max_num_batched_tokens: Annotated[
        Positive, Meta(description="The most tokens computed in one step; longer prompts are split.")
    ] = 512
    kv_cache_tokens: Annotated[
        Positive | None, Meta(description="The size of each engine's KV pool. Unset: sized from free memory.")
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1, description="The share of a GPU's memory that may be in use once the KV pool is made.")
    ] = 0.9
    tensor_parallel_size: Annotated[
        Positive, Meta(description="The GPUs, or CPU processes, among which each engine's model is divided.")
    ] = 1
    enable_prefix_caching: Annotated[bool, Meta(description="Reuse the KV blocks of prompts seen before.")] = True
    max_waiting_requests: Annotated[
        Positive, Meta(description="The length of each engine's queue. When it is full, the worst request gets a 429.")
    ] = 4096
    max_waiting_bytes: Annotated[
        int, Meta(ge=1, lt=2**62, description="The memory that the requests in each engine's queue may take.")
    ] = 2**29
    max_queue_seconds: Annotated[
        Seconds, Meta(description="A request that has not started after this long is refused as overloaded.")
    ] = 300.0
    max_request_seconds: Annotated[
        Seconds, Meta(description="A request that has not ended after this long is aborted.")
    ] = 3600.0
    role: Annotated[
        Literal["both", "prefill", "decode"],
        Meta(description="The part of each request that routers send to these engines."),
    ] = "both"
    kv_transfer_seconds: Annotated[
        Seconds, Meta(description="How long exported KV blocks are kept for a peer, and how long a peer is waited for.")
    ] = 10.0
    speculation: Annotated[bool, Meta(description="Check drafted tokens, to generate several in one step.")] = True
    logits_processors: Annotated[
        dict[str, str], Meta(description="Your own logits processors, each as NAME=module:attribute.")
    ] = {}
    threads: Annotated[
        Positive | None, Meta(description="The CPU cores that each engine computes on. Unset: an equal share of all.")
    ] = None
