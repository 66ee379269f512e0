"""Finds a model's tool format by seeing how its template writes a call."""

import re
from collections.abc import Callable
from typing import Any

from cluster.text.tools.format import ToolFormat
from cluster.text.tools.json_formats import Hermes, Llama, Mistral
from cluster.text.tools.qwen_xml import QwenXml
from cownose.errors import BadRequestError

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "offered", "description": "A tool.", "parameters": _PARAMETERS}}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "called", "arguments": {"key": "value"}}}
_MESSAGES: list[dict[str, Any]] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "returned", "tool_call_id": "123456789", "name": "called"},
]
_FORMATS = {
    r"<tool_call>\s*<function=called>": QwenXml(),
    r'<tool_call>\s*\{"name": "called"': Hermes(),
    r'\[TOOL_CALLS\]\s*\[\{"name": "called"': Mistral(writes_list=True),
    r"\[TOOL_CALLS\]called\[": Mistral(writes_list=False),
    r'\{"name": "called", "parameters"': Llama(),
}


def native_format(render: Callable[[list[dict[str, Any]], list[dict[str, Any]]], str]) -> ToolFormat | None:
    """None unless the template shows tools, calls and results, in a format that can be read."""
    try:
        text = render(_MESSAGES, _TOOLS)
    except BadRequestError:
        return None
    if "offered" not in text or "returned" not in text:
        return None
    return next((format_ for pattern, format_ in _FORMATS.items() if re.search(pattern, text)), None)
