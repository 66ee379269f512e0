"""Writes tools, calls and results into plain messages, in the Hermes format, for a template that cannot."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from cluster.text.tools.format import json_text

_INSTRUCTIONS = """\
You can call these tools:
<tools>
{tools}
</tools>

To call one, write this, once for each call:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
Each result comes back inside <tool_response> tags. If you need no tool, answer in plain text."""


def as_plain_messages(messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    plain: list[dict[str, Any]] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    if not tools:
        return plain
    instructions = _INSTRUCTIONS.format(tools="\n".join(json_text(tool["function"]) for tool in tools))
    if plain[0]["role"] in ("system", "developer"):
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{instructions}"}, *plain[1:]]
    return [{"role": "system", "content": instructions}, *plain]


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    calls = [f"<tool_call>\n{json_text(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], *calls]))}
