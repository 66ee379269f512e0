"""A served model: the entry to the pipeline, which checks a request and sends it to the engines."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from cluster.config import ServerConfig
from cluster.images.pictures import Picture, PictureLoader, read_preprocessor
from cluster.images.sources import Fetcher
from cluster.model_files import read_json
from cluster.pipeline.caller import LOCAL, Caller
from cluster.pipeline.choice import Choice
from cluster.pipeline.defaults import read_defaults, read_eos_token_ids
from cluster.pipeline.generation import Generation
from cluster.pipeline.parameters import sampling_params
from cluster.pipeline.pooling_files import read_pooling_files
from cluster.pipeline.prompts import Prompt, chat_prompt, completion_prompts
from cluster.pipeline.thinking import thinking_after
from cluster.pipeline.tools import ToolUse, tool_use
from cluster.routing.interface import Engines, NoEngineError, Submission
from cluster.text.reply import ReplySyntax
from cluster.text.template import ChatTemplate, content_text, image_urls
from cluster.text.tokenizer import Tokenizer, read_tokenizer_files
from cownose.errors import BadRequestError, UnavailableError
from cownose.requests import ChatRequest, CompletionRequest, GenerationRequest
from cownose.responses import TokenizerInfo
from cownose.sampling import Thinking
from engine_core.errors import StartupError
from engine_core.messages import Adapter, EngineInfo, NewRequest, Task
from sampling.processors.registry import ProcessorRegistry
from workers.download import model_folder

_TIER_PRIORITIES: dict[str | None, float] = {"priority": -1.0, "flex": 1.0}
_ROUTES: dict[Task, str] = {
    "generate": "generates text: use /v1/chat/completions or /v1/completions",
    "embed": "is an embedding model: use /v1/embeddings",
    "score": "is a reranker: use /v1/rerank",
}
_MAX_CALL_BYTES = 48 * 2**20
_MAX_INLINE_BYTES = 2048
"""A request up to this size is prepared in about a millisecond, which is not worth a thread."""


class _ProcessorTemplate(msgspec.Struct):
    """Where vision models from before `chat_template.jinja` keep theirs."""

    chat_template: str | None = None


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
        own_source = files.chat_template or read_json(folder / "chat_template.json", _ProcessorTemplate).chat_template
        source = _read_template(config.chat_template) if config.chat_template else own_source
        self.pooling_files = read_pooling_files(folder)
        self.tokenizer = Tokenizer(files.definition, source or "", lowercases=self.pooling_files.lowercases)
        preprocessor, fetcher = read_preprocessor(folder), Fetcher(config.allowed_media_domains)
        self._pictures = PictureLoader(preprocessor, fetcher) if preprocessor else None
        image_token = preprocessor.placeholder if preprocessor else None
        self.template = ChatTemplate(source, self.tokenizer, files.special_tokens, image_token) if source else None
        bos, eos, pad, unk = (files.special_tokens.get(f"{name}_token") for name in ("bos", "eos", "pad", "unk"))
        self.tokenizer_info = TokenizerInfo(bos, eos, pad, unk, source)
        self._eos_token_ids = sorted(
            id_ for id_ in {files.eos_token_id, *read_eos_token_ids(folder)} if id_ is not None
        )

    async def generate(
        self, request: ChatRequest | CompletionRequest, caller: Caller = LOCAL, adapter: Adapter | None = None
    ) -> Generation:
        """Return once the engines have accepted every choice. Raises `APIError`, and then leaves nothing running."""
        call_id = secrets.token_hex(16)
        info = await self.info("generate")
        pictures = await self.pictures(request, caller) if isinstance(request, ChatRequest) else []
        prepare = partial(self._prepare, caller.engine_id_prefix(call_id), request, pictures, info, caller, adapter)
        is_quick = not pictures and _is_quick_to_prepare(request)
        requests, choices = prepare() if is_quick else await asyncio.to_thread(prepare)
        generation = Generation(call_id, await self.submit(requests), choices, request.n or 1)
        try:
            await generation.wait_until_accepted()
        except BaseException:
            generation.close()
            raise
        return generation

    async def info(self, task: Task | None = None) -> EngineInfo:
        """Raises `APIError` if no engine comes up, or if the model is not for `task`."""
        try:
            info = await self.engines.info()
        except NoEngineError as error:
            raise _unavailable(error) from None
        if task and task != info.task:
            raise BadRequestError(f"{self.config.name} {_ROUTES[info.task]}.", "model", code="wrong_task")
        return info

    async def submit(self, requests: Sequence[NewRequest]) -> Submission:
        try:
            return await self.engines.submit(requests)
        except NoEngineError as error:
            raise _unavailable(error) from None

    async def pictures(self, request: ChatRequest, caller: Caller) -> list[Picture]:
        if not (urls := image_urls(request.messages)):
            return []
        if self._pictures is None:
            _, param = urls[0]
            raise BadRequestError(f"`{param}` has an image, but {self.config.name} is served for text only.", param)
        return await self._pictures.load(urls, (caller.tenant, request.cache_salt or ""), caller.hold)

    def priority(self, given: float | None, tier: str | None, caller: Caller) -> float:
        """As engines take it, lower first, and no better than the caller is allowed."""
        sign = -1.0 if self.config.priority_order == "higher_first" else 1.0
        priority = _TIER_PRIORITIES.get(tier, 0.0) if given is None else 0.0 + sign * given
        return priority if caller.best_priority is None else max(priority, 0.0 + sign * caller.best_priority)

    def _prepare(
        self,
        id_prefix: str,
        request: ChatRequest | CompletionRequest,
        pictures: Sequence[Picture],
        info: EngineInfo,
        caller: Caller,
        adapter: Adapter | None,
    ) -> tuple[list[NewRequest], dict[str, Choice]]:
        prompts = self._prompts(request, pictures, info)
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
                    id=f"{id_prefix}{index}",
                    prompt_token_ids=prompt.token_ids,
                    sampling=sampling,
                    eos_token_ids=eos_token_ids,
                    choice=choice,
                    priority=self.priority(request.priority, request.service_tier, caller),
                    tenant=caller.tenant,
                    cache_salt=request.cache_salt or "",
                    predicted_token_ids=predicted_token_ids,
                    images=prompt.images,
                    adapter=adapter,
                )
                requests.append(new_request)
                choices[new_request.id] = Choice(index, prompt, request, self.tokenizer, syntax)
        return requests, choices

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

    def _prompts(
        self, request: ChatRequest | CompletionRequest, pictures: Sequence[Picture], info: EngineInfo
    ) -> list[Prompt]:
        if isinstance(request, ChatRequest):
            return [chat_prompt(request, self.template, pictures, self.tokenizer, info)]
        return completion_prompts(request, self.tokenizer, info)

    def _predicted_token_ids(self, request: GenerationRequest, info: EngineInfo) -> list[int]:
        """A prediction is only a hint, so whatever no output could match is dropped."""
        if request.prediction is None:
            return []
        text = content_text(request.prediction["content"], "prediction.content")
        token_ids = self.tokenizer.encode(text[: info.max_model_len * self.tokenizer.max_token_bytes])
        return [id_ for id_ in token_ids[: info.max_model_len] if id_ < info.vocab_size]


def _unavailable(error: NoEngineError) -> UnavailableError:
    return UnavailableError(str(error) or "No engine is up.")


def _is_quick_to_prepare(request: GenerationRequest) -> bool:
    has_grammar = request.response_format or request.structured_outputs or getattr(request, "tools", None)
    return not has_grammar and len(msgspec.json.encode(request)) <= _MAX_INLINE_BYTES


def _check_size(request: GenerationRequest, prompts: list[Prompt], shared: object) -> None:
    """Each choice goes to an engine whole, so a small body could otherwise become gigabytes."""
    if (n := request.n or 1) * len(prompts) == 1:
        return
    prompt_bytes = len(msgspec.msgpack.encode([prompt.token_ids for prompt in prompts]))
    prompt_bytes += sum(len(image.pixels) for prompt in prompts for image in prompt.images)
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
