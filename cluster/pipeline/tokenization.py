"""Tokenizes and detokenizes for clients, exactly as for a request to generate. Both can take a while."""

import asyncio
from collections.abc import Sequence

from cluster.pipeline.caller import Caller
from cluster.pipeline.model import ServedModel
from cluster.pipeline.prompts import chat_text, check_token_ids
from cluster.text.detokenizer import Detokenizer
from cownose.errors import BadRequestError
from cownose.requests import ChatRequest, TokenizeRequest

MAX_TOKENIZED_BYTES = 2 * 2**20
"""The tokenizer needs up to two hundred times a text's size in memory."""


async def tokenize(model: ServedModel, request: TokenizeRequest, caller: Caller) -> list[int]:
    if request.prompt is not None and request.messages is None:
        adds = request.add_special_tokens is not False
        return await asyncio.to_thread(_encode, model, request.prompt, "prompt", add_special_tokens=adds)
    if request.prompt is not None or request.messages is None:
        raise BadRequestError("Give either `prompt` or `messages`.", "prompt")
    chat = ChatRequest(
        request.messages,
        tools=request.tools,
        chat_template_kwargs=request.chat_template_kwargs,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        add_special_tokens=request.add_special_tokens,
    )
    return await tokenize_chat(model, chat, caller)


async def tokenize_chat(model: ServedModel, request: ChatRequest, caller: Caller) -> list[int]:
    text = await asyncio.to_thread(chat_text, request, model.template, await model.pictures(request, caller))
    return await asyncio.to_thread(
        _encode, model, text, "messages", add_special_tokens=bool(request.add_special_tokens)
    )


def detokenize(model: ServedModel, token_ids: Sequence[int]) -> str:
    check_token_ids(token_ids, model.tokenizer.size, "tokens")
    detokenizer = Detokenizer(model.tokenizer, skip_special_tokens=False, starts_text=True)
    return "".join([detokenizer.push(token_id) for token_id in token_ids]) + detokenizer.flush()


def _encode(model: ServedModel, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
    if len(text.encode()) > MAX_TOKENIZED_BYTES:
        raise BadRequestError(f"`{param}` is over the limit of {MAX_TOKENIZED_BYTES // 2**20} MiB of text.", param)
    return model.tokenizer.encode(text, add_special_tokens=add_special_tokens)
