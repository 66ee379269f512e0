"""Turns a request's messages or prompts into token ids that fit the model."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from cluster.images.pictures import Picture, placed
from cluster.text.template import ChatTemplate
from cluster.text.tokenizer import Tokenizer
from cownose.errors import BadRequestError, ContextLengthError
from cownose.requests import ChatRequest, CompletionRequest
from engine_core.messages import EngineInfo, Image

MAX_CHOICES = 1024
"""In one call: its prompts times `n`."""


class Prompt(Struct, frozen=True):
    token_ids: list[int]
    text: str | None = None
    """As the caller gave it, if it came as text."""
    images: tuple[Image, ...] = ()


def check_token_ids(token_ids: Collection[int], vocab_size: int, param: str) -> None:
    if token_ids and (largest := max(token_ids)) >= vocab_size:
        message = f"`{param}` has the token id {largest}, but this model's ids are below {vocab_size}."
        raise BadRequestError(message, param)


def chat_text(request: ChatRequest, template: ChatTemplate | None, pictures: Sequence[Picture]) -> str:
    """The one place where a conversation becomes a prompt."""
    if template is None:
        message = "This model has no chat template. Use /v1/completions, or serve it with --chat-template."
        raise BadRequestError(message, "messages")
    continues = bool(request.continue_final_message)
    if continues and request.add_generation_prompt:
        message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
        raise BadRequestError(message, "continue_final_message")
    variables = request.chat_template_kwargs or {}
    if effort := request.reasoning_effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    text = template.render(
        request.messages,
        variables,
        () if request.tool_choice == "none" else request.tools or (),
        add_generation_prompt=not continues and request.add_generation_prompt is not False,
        continue_final_message=continues,
    )
    if not template.image_token:
        return text
    first, *rest = text.split(template.image_token)
    if len(rest) != len(pictures):
        raise BadRequestError(f"The chat template wrote {len(rest)} images for the {len(pictures)} given.", "messages")
    return first + "".join(picture.text + after for picture, after in zip(pictures, rest, strict=True))


def chat_prompt(
    request: ChatRequest,
    template: ChatTemplate | None,
    pictures: Sequence[Picture],
    tokenizer: Tokenizer,
    info: EngineInfo,
) -> Prompt:
    text = chat_text(request, template, pictures)
    token_ids = _encode(text, tokenizer, info, "messages", add_special_tokens=bool(request.add_special_tokens))
    if pictures and template and template.image_token:
        return Prompt(token_ids, images=placed(pictures, token_ids, tokenizer.added_ids[template.image_token]))
    return Prompt(token_ids)


def completion_prompts(request: CompletionRequest, tokenizer: Tokenizer, info: EngineInfo) -> list[Prompt]:
    given = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    token_ids = [item for item in given if isinstance(item, int)]
    items = [token_ids] if len(token_ids) == len(given) else given
    if len(items) * (request.n or 1) > MAX_CHOICES:
        raise BadRequestError(f"The length of `prompt` times `n` must be at most {MAX_CHOICES}.", "prompt")
    add_special_tokens = request.add_special_tokens is not False
    prompts = []
    for item in items:
        if isinstance(item, int):
            raise BadRequestError("`prompt` mixes token ids with whole prompts.", "prompt")
        if isinstance(item, str):
            ids = _encode(item, tokenizer, info, "prompt", add_special_tokens=add_special_tokens)
            prompts.append(Prompt(ids, item))
        else:
            prompts.append(Prompt(_checked(item, info, "prompt")))
    return prompts


def _encode(text: str, tokenizer: Tokenizer, info: EngineInfo, param: str, *, add_special_tokens: bool) -> list[int]:
    if (fewest_tokens := len(text) // tokenizer.max_token_bytes) >= info.max_model_len:
        raise _too_long(f"at least {fewest_tokens}", info, param)
    return _checked(tokenizer.encode(text, add_special_tokens=add_special_tokens), info, param)


def _checked(token_ids: list[int], info: EngineInfo, param: str) -> list[int]:
    if not token_ids:
        raise BadRequestError(f"`{param}` is empty.", param)
    if len(token_ids) >= info.max_model_len:
        raise _too_long(str(len(token_ids)), info, param)
    check_token_ids(token_ids, info.vocab_size, param)
    return token_ids


def _too_long(count: str, info: EngineInfo, param: str) -> ContextLengthError:
    # LiteLLM knows this error by its first words; LangChain and Anthropic's clients by "prompt is too long".
    return ContextLengthError(
        f"This model's maximum context length is {info.max_model_len} tokens. "
        f"The prompt is too long: it has {count} tokens, which leaves no room for output.",
        param,
    )
