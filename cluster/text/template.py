"""Renders messages into a prompt, in which only the template's own control tokens are control tokens."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from cluster.text.tokenizer import BREAK, Tokenizer
from cluster.text.tools.detection import native_format
from cluster.text.tools.format import json_value
from cluster.text.tools.history import as_plain_messages
from cluster.text.tools.json_formats import Hermes
from cownose.errors import BadRequestError
from cownose.requests import ContentPart, EarlierCall, Message, Tool
from engine_core.errors import StartupError

# What the renderer takes as its own arguments, or gives to every template.
_RESERVED = frozenset(
    {"self", "messages", "conversations", "tools", "documents", "chat_template", "return_assistant_tokens_mask"}
    | {"add_generation_prompt", "continue_final_message", "raise_exception", "strftime_now", "namespace", "range"}
)
_TEXT_FIELDS = ("name", "tool_call_id")


def content_text(content: str | list[ContentPart] | None, param: str) -> str:
    """The text of a message's content. Its parts are joined by newlines."""
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        if part["type"] not in ("text", "refusal"):
            raise BadRequestError(f"`{param}` has a part of type {part['type'][:40]!r}, which is not supported.", param)
        text = part.get("text") if part["type"] == "text" else part.get("refusal")
        if text is None:
            raise BadRequestError(f"`{param}` has a part with no `{part['type']}`.", param)
        texts.append(text)
    return "\n".join(texts)


def image_urls(messages: Sequence[Message]) -> list[tuple[str, str]]:
    """The URL of each image, with the field that holds it."""
    urls = []
    for index, message in enumerate(messages):
        content = message.get("content")
        for part in filter(_is_image, content) if isinstance(content, list) else ():
            given, param = part.get("image_url"), f"messages[{index}].content"
            if not (url := given["url"] if isinstance(given, dict) else given):
                raise BadRequestError(f"`{param}` has an image with no `image_url`.", param)
            urls.append((url, param))
    return urls


def _is_image(part: ContentPart) -> bool:
    return part["type"] == "image_url"


class _Escaper:
    """Breaks every control token in a caller's strings."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._broken = {token: token[0] + BREAK + token[1:] for token in tokens if len(token) > 1}
        self._first_characters = {token[0] for token in self._broken}
        self._beginnings = {token[:end] for token in self._broken for end in range(1, len(token))}
        self._last_characters = {beginning[-1] for beginning in self._beginnings}
        self._longest = max(map(len, self._broken), default=0)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._escape(value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value

    def _escape(self, text: str) -> str:
        # One regular expression could hold the GIL for seconds on a long text.
        if any(character in text for character in self._first_characters):
            for token, broken in self._broken.items():
                while token in text:  # A token can overlap itself.
                    text = text.replace(token, broken)
        # A template may trim this text and put another right after it, which could complete a token.
        trimmed = text.rstrip()
        if trimmed[-1:] in self._last_characters and any(
            trimmed[-length:] in self._beginnings for length in range(1, self._longest)
        ):
            return trimmed + BREAK + text[len(trimmed) :]
        return text


class ChatTemplate:
    def __init__(
        self, source: str, tokenizer: Tokenizer, special_tokens: Mapping[str, Any], image_token: str | None = None
    ) -> None:
        """`special_tokens` are the variables, such as `bos_token`, that the template expects.

        A vision model's template writes `image_token` for each image.
        """
        if image_token and image_token not in tokenizer.special_tokens:
            raise StartupError(f"The tokenizer lacks the special token {image_token}, which stands for an image.")
        try:
            render_jinja_template([], chat_template=source)
        except TemplateSyntaxError as error:
            raise StartupError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        self._source = source
        self.image_token = image_token
        self._special_tokens = special_tokens
        self._knows_developer = re.search("""["']developer["']""", source) is not None
        self._escape = _Escaper(tokenizer.control_tokens)
        # Markers such as `<think>` are part of the text that a model returns, and go back to it as they came.
        self._escape_assistant = _Escaper(tokenizer.special_tokens)
        self._native_format = native_format(self._run)
        self.tool_format = self._native_format or Hermes()

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        tools: Sequence[Tool] = (),
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """Return the text for `Tokenizer.encode`."""
        for name in variables:
            if name in _RESERVED or name in self._special_tokens:
                raise BadRequestError(f"`chat_template_kwargs` cannot set `{name}`.", "chat_template_kwargs")
        try:
            conversation = [self._message(message, f"messages[{index}]") for index, message in enumerate(messages)]
            offered = [self._escape(_tool(tool)) for tool in tools]
            if self._native_format:
                conversation = self._native_format.adapt_history(_with_result_names(conversation))
            else:
                conversation, offered = as_plain_messages(conversation, offered), []
        except RecursionError:
            raise BadRequestError("`messages` has a tool call that is nested too deep.", "messages") from None
        return self._run(
            conversation,
            offered,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **self._escape(dict(variables)),
        )

    def _run(self, conversation: list[dict[str, Any]], tools: list[Any], /, **variables: Any) -> str:
        if token := self.image_token:
            conversation = [message | {"content": _parts(message["content"], token)} for message in conversation]
        try:
            # transformers annotates the result as a string, but it is the texts and their assistant spans.
            texts = render_jinja_template(
                [conversation], tools or None, chat_template=self._source, **self._special_tokens, **variables
            )[0]
        except Exception as error:  # A template is a program, and can raise anything at input that it does not expect.
            cause = str(error).replace(BREAK, "")[:300]
            raise BadRequestError(f"The chat template refused the messages: {cause}", "messages") from None
        return texts[0]

    def _message(self, message: Message, param: str) -> dict[str, Any]:
        role = message["role"]
        escape = self._escape_assistant if role == "assistant" else self._escape
        fields = {key: escape(value) for key, value in message.items() if key in _TEXT_FIELDS and value}
        fields["role"] = "system" if role == "developer" and not self._knows_developer else role
        fields["content"] = self._content(message.get("content"), escape, f"{param}.content")
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            fields["reasoning"] = fields["reasoning_content"] = escape(reasoning)
        if calls := message.get("tool_calls"):
            fields["tool_calls"] = [self._escape(_call(call)) for call in calls]
        return fields

    def _content(self, content: str | list[ContentPart] | None, escape: _Escaper, param: str) -> str:
        """Until the template runs, an image is its token in the text, where no caller's text can spell one."""
        if not (self.image_token and isinstance(content, list)):
            return str(escape(content_text(content, param)))
        runs = ((is_image, list(run)) for is_image, run in groupby(content, _is_image))
        return "".join(
            self.image_token * len(run) if is_image else escape(content_text(run, param)) for is_image, run in runs
        )


def _parts(content: str, image_token: str) -> list[dict[str, str]]:
    """The content as a vision model's template expects it. Some print nothing for a plain string."""
    first, *rest = content.split(image_token)
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": text}] if text else [{"type": "image"}]
    return parts


def _tool(tool: Tool) -> dict[str, Any]:
    """Templates expect a description and parameters, and `strict` is no concern of the model's."""
    given = tool["function"]
    parameters = given.get("parameters") or {"type": "object", "properties": {}}
    function = {"name": given["name"], "description": given.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _call(call: EarlierCall) -> dict[str, Any]:
    """Templates expect the arguments as an object. Broken ones stay text: the model may have written them so."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str) and isinstance(value := json_value(arguments), dict):
        arguments = value
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id") or "", "type": "function", "function": function}


def _with_result_names(conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Some templates name the tool in its result, which clients give only the call's id."""
    names: dict[str, str] = {}
    for message in conversation:
        names.update((call["id"], call["function"]["name"]) for call in message.get("tool_calls", ()))
        if message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
    return conversation
