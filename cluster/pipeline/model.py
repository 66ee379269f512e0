"""A served model: the entry to the pipeline, which checks a request and sends it to the engines."""

import asyncio
import secrets
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from cluster.config import ServerConfig
from cluster.pipeline.choice import Choice
from cluster.pipeline.defaults import read_defaults, read_eos_token_ids
from cluster.pipeline.generation import Generation
from cluster.pipeline.parameters import sampling_params
from cluster.pipeline.prompts import Prompt, chat_prompt, completion_prompts
from cluster.pipeline.thinking import thinking_after
from cluster.pipeline.tools import ToolUse, tool_use
from cluster.routing.interface import Engines, NoEngineError
from cluster.text.reply import ReplySyntax
from cluster.text.template import ChatTemplate, content_text
from cluster.text.tokenizer import Tokenizer, read_tokenizer_files
from cownose.errors import BadRequestError, UnavailableError
from cownose.requests import ChatRequest, CompletionRequest, GenerationRequest
from cownose.responses import TokenizerInfo
from cownose.sampling import Thinking
from engine_core.errors import StartupError
from engine_core.messages import EngineInfo, NewRequest
from sampling.processors.registry import ProcessorRegistry
from workers.download import model_folder

_TIER_PRIORITIES: dict[str | None, float] = {"priority": -1.0, "flex": 1.0}
_MAX_CALL_BYTES = 48 * 2**20
_MAX_INLINE_BYTES = 2048
"""A request up to this size is prepared in about a millisecond, which is not worth a thread."""


class ServedModel:
    def __init__(self, config: ServerConfig, engines: Engines) -> None:
        """Load the tokenizer, the chat template and the generation config. Blocks, and may raise `StartupError`."""
        self.config = config
        self.engines = engines
        self.created = int(time.time())
        self.processors = ProcessorRegistry(config.logits_processors)
        folder = model_folder(config.model, config.revision, weights=False)
        self._defaults = read_defaults(folder, config.override_generation_config)
        files = read_tokenizer_files(folder)
        source = _read_template(config.chat_template) if config.chat_template else files.chat_template
        self.tokenizer = Tokenizer(files.definition, source or "")
        self.template = ChatTemplate(source, self.tokenizer, files.special_tokens) if source else None
        bos, eos, pad, unk = (files.special_tokens.get(f"{name}_token") for name in ("bos", "eos", "pad", "unk"))
        self.tokenizer_info = TokenizerInfo(bos, eos, pad, unk, source)
        self._eos_token_ids = sorted(
            id_ for id_ in {files.eos_token_id, *read_eos_token_ids(folder)} if id_ is not None
        )

    async def generate(self, request: ChatRequest | CompletionRequest) -> Generation:
        """Return once the engines have accepted every choice. Raises `APIError`, and then leaves nothing running."""
        call_id = secrets.token_hex(16)
        try:
            info = await self.engines.info()
            if _is_quick_to_prepare(request):
                requests, choices = self._prepare(call_id, request, info)
            else:
                requests, choices = await asyncio.to_thread(self._prepare, call_id, request, info)
            submission = await self.engines.submit(requests)
        except NoEngineError as error:
            raise UnavailableError(str(error) or "No engine is up.") from None
        generation = Generation(call_id, submission, choices, request.n or 1)
        try:
            await generation.wait_until_accepted()
        except BaseException:
            generation.close()
            raise
        return generation

    def _prepare(
        self, call_id: str, request: ChatRequest | CompletionRequest, info: EngineInfo
    ) -> tuple[list[NewRequest], dict[str, Choice]]:
        prompts = self._prompts(request, info)
        chat = request if isinstance(request, ChatRequest) else None
        tools = tool_use(chat, self.template.tool_format) if chat and self.template else None
        starts_reply = chat is not None and not chat.continue_final_message
        shared = sampling_params(request, self._defaults, self.tokenizer, self.processors, info, tools)
        eos_token_ids = tuple(id_ for id_ in self._eos_token_ids if id_ < info.vocab_size)
        predicted_token_ids = self._predicted_token_ids(request, info)
        _check_size(request, prompts, (shared, predicted_token_ids))
        requests: list[NewRequest] = []
        choices = {}
        for prompt in prompts:
            max_tokens = min(shared.max_tokens, info.max_model_len - len(prompt.token_ids))
            seed = secrets.randbits(63) if request.seed is None else request.seed
            sampling = replace(shared, seed=seed, max_tokens=max_tokens, min_tokens=min(shared.min_tokens, max_tokens))
            thinking = thinking_after(prompt.token_ids, sampling, self.tokenizer, starts_reply=starts_reply)
            if thinking and sampling.grammar:
                sampling = replace(sampling, grammar=replace(sampling.grammar, thinking=thinking))
            syntax = self._syntax(thinking, tools) if chat else None
            for choice in range(request.n or 1):
                index = len(requests)
                new_request = NewRequest(
                    id=f"{call_id}-{index}",
                    prompt_token_ids=prompt.token_ids,
                    sampling=sampling,
                    eos_token_ids=eos_token_ids,
                    choice=choice,
                    priority=self._priority(request),
                    cache_salt=request.cache_salt or "",
                    predicted_token_ids=predicted_token_ids,
                )
                requests.append(new_request)
                choices[new_request.id] = Choice(index, prompt, request, self.tokenizer, syntax)
        return requests, choices

    def _priority(self, request: GenerationRequest) -> float:
        if request.priority is None:
            return _TIER_PRIORITIES.get(request.service_tier, 0.0)
        return 0.0 - request.priority if self.config.priority_order == "higher_first" else request.priority

    def _syntax(self, thinking: Thinking | None, tools: ToolUse | None) -> ReplySyntax | None:
        """None for a reply that can only be text, which then needs no parser."""
        if not (thinking or tools):
            return None
        syntax = ReplySyntax()
        if thinking:
            start, end = map(self.tokenizer.token_label, (thinking.start_token_id, thinking.end_token_id))
            if start and end:
                syntax = ReplySyntax(thinking_markers=(start, end), starts_thinking=thinking.is_open)
        if tools:
            syntax = replace(syntax, tool_format=tools.format, tools=tools.schemas, max_calls=tools.max_calls)
        return syntax

    def _prompts(self, request: ChatRequest | CompletionRequest, info: EngineInfo) -> list[Prompt]:
        if isinstance(request, ChatRequest):
            return [chat_prompt(request, self.template, self.tokenizer, info)]
        return completion_prompts(request, self.tokenizer, info)

    def _predicted_token_ids(self, request: GenerationRequest, info: EngineInfo) -> list[int]:
        """A prediction is only a hint, so whatever no output could match is dropped."""
        if request.prediction is None:
            return []
        text = content_text(request.prediction["content"], "prediction.content")
        token_ids = self.tokenizer.encode(text[: info.max_model_len * self.tokenizer.max_token_bytes])
        return [id_ for id_ in token_ids[: info.max_model_len] if id_ < info.vocab_size]


def _is_quick_to_prepare(request: GenerationRequest) -> bool:
    has_grammar = request.response_format or request.structured_outputs or getattr(request, "tools", None)
    return not has_grammar and len(msgspec.json.encode(request)) <= _MAX_INLINE_BYTES


def _check_size(request: GenerationRequest, prompts: list[Prompt], shared: object) -> None:
    """Each choice goes to an engine whole, so a small body could otherwise become gigabytes."""
    if (n := request.n or 1) * len(prompts) == 1:
        return
    prompt_bytes = len(msgspec.msgpack.encode([prompt.token_ids for prompt in prompts]))
    if n * (prompt_bytes + len(prompts) * len(msgspec.msgpack.encode(shared))) > _MAX_CALL_BYTES:
        message = f"The choices, each with its prompt and parameters, take over {_MAX_CALL_BYTES // 2**20} MiB."
        raise BadRequestError(f"{message} Lower `n`, or send fewer prompts.", "n")


def _read_template(path: str) -> str:
    try:
        source = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"Cannot read the chat template {path}: {error}") from None
    if not source.strip():
        raise StartupError(f"The chat template {path} is empty.")
    return source
