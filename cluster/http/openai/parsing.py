"""Decodes a request, and refuses the fields that other servers honour and this one cannot."""

from typing import Any, TypeVar

import msgspec

from cluster.http.body import check_depth, decode, unsupported
from cownose.requests import GenerationRequest, TokenizeRequest

R = TypeVar("R", bound=GenerationRequest | TokenizeRequest)

# Each field, with the values besides null and empty ones at which it changes nothing. A field that one route has, such
# as `echo`, is refused on the others.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "best_of": (1,),
    "length_penalty": (1,),
    **dict.fromkeys(("tools", "functions", "audio", "suffix", "echo", "top_logprobs"), ()),
    **dict.fromkeys(("use_beam_search", "truncate_prompt_tokens", "return_tokens_as_token_ids", "prompt_embeds"), ()),
    **dict.fromkeys(("chat_template", "documents", "kv_transfer_params", "custom_logit_processor", "lora_path"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"), ()),
    **dict.fromkeys(("regex", "ebnf", "json_schema", "grammar"), ()),
    **dict.fromkeys(("vllm_xargs", "repetition_detection", "logprob_token_ids", "mm_processor_kwargs"), ()),
    **dict.fromkeys(("stop_regex", "no_stop_trim", "session_params", "return_hidden_states", "watermarking"), ()),
}
_UNSUPPORTED_IN_STRUCTURED_OUTPUTS = (
    "structural_tag",
    "whitespace_pattern",
    "disable_any_whitespace",
    "disable_additional_properties",
)
_FREE_FORM = ("response_format", "structured_outputs", "logits_processors", "chat_template_kwargs", "tools")

_Others = msgspec.defstruct(
    "_Others", [(name, Any, None) for name in (*_UNSUPPORTED, "web_search_options", "structured_outputs")]
)


def parse_request(body: bytes, type_: type[R]) -> R:
    request = decode(body, type_)
    others: Any = decode(body, _Others)
    for name, harmless in _UNSUPPORTED.items():
        if (value := getattr(others, name)) and value not in harmless and not hasattr(request, name):
            raise unsupported(name)
    if others.web_search_options is not None:  # Even an empty one asks for a search.
        raise unsupported("web_search_options")
    for name in _UNSUPPORTED_IN_STRUCTURED_OUTPUTS:
        if isinstance(others.structured_outputs, dict) and others.structured_outputs.get(name):
            raise unsupported(f"structured_outputs.{name}")
    for name in _FREE_FORM:
        if value := getattr(request, name, None):
            check_depth(value, name)
    for index, message in enumerate(getattr(request, "messages", None) or ()):
        if calls := message.get("tool_calls"):
            check_depth(calls, f"messages[{index}].tool_calls")
    return request
