"""`cownose chat`."""

import codecs
import sys
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer

from cluster.cli.remote import DEFAULT_URL, ApiKey, Url, describe, failing_in_one_line
from cluster.cli.terminal import INTERRUPTED, fail, one_line, printable, say
from cownose import Client, ContextLengthError, CownoseError, Message

_HELP = """\
Enter sends, and Alt-Enter starts a new line. Ctrl-C stops a reply, and Ctrl-D leaves.
/clear forgets the conversation, /retry answers again, /system TEXT sets the system prompt, /exit leaves."""


def chat(
    message: Annotated[
        str | None, typer.Argument(metavar="[MESSAGE]", help="Answer this and exit. Piped input is added to it.")
    ] = None,
    *,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[str | None, typer.Option(metavar="TEXT", help="Needed if several are served.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", min=1, help="The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, typer.Option(metavar="N", min=0, help="Unset: the model's own.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes replies repeatable.")] = None,
) -> None:
    """Chat with a served model."""
    with failing_in_one_line(url), Client(url, api_key=api_key) as client:
        fields = {"model": _choose(client, model), "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        conversation = _Conversation(client, fields, system)
        if message is None and sys.stdin.isatty():
            return _converse(conversation, url)
        text = "\n\n".join(filter(None, [message, None if sys.stdin.isatty() else _piped_text()]))
        if not text:
            fail("There is no message: the input is empty.")
        try:
            conversation.ask(text)
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
        except UnicodeEncodeError:
            fail("The message is not valid UTF-8.")


def _choose(client: Client, model: str | None) -> str:
    models = client.models()
    served, bases = [each.id for each in models], [each.id for each in models if each.parent is None]
    if model is None and len(bases) == 1:
        return bases[0]
    if model is None or model not in served:
        fail(f"Choose with --model among those served: {', '.join(served)}.")
    return model


def _piped_text() -> str:
    data = sys.stdin.buffer.read()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").rstrip()
    except UnicodeDecodeError as error:
        fail(f"The input is not valid {error.encoding.upper()}, at byte {error.start + 1}.")


@dataclass
class _Conversation:
    client: Client
    fields: dict[str, Any]
    system: str | None
    turns: list[tuple[str, str]] = field(default_factory=list)
    """Each message with its reply."""

    def ask(self, text: str) -> None:
        """Print the reply. One that is cut short is remembered as far as it was seen."""
        # Forgetting is final only once a reply has come: the message may be too long by itself.
        for start in range(len(self.turns) + 1):
            reply: list[str] = []
            try:
                return self._stream(self._messages(self.turns[start:], text), reply)
            except ContextLengthError:
                if start == len(self.turns):
                    raise
            finally:
                if reply:
                    self.turns = [*self.turns[start:], (text, "".join(reply))]
                    if start:
                        say(f"To fit the context, the oldest turns were forgotten ({start}).")

    def _messages(self, turns: list[tuple[str, str]], text: str) -> list[Message]:
        messages: list[Message] = [{"role": "system", "content": self.system}] if self.system else []
        for asked, answered in turns:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        return [*messages, {"role": "user", "content": text}]

    def _stream(self, messages: list[Message], reply: list[str]) -> None:
        """Reasoning goes to standard error, so that a pipe gets the answer alone."""
        is_reasoning, finish_reason = False, None
        with self.client.stream_chat(messages, **self.fields) as stream:
            try:
                for chunk in stream:
                    if chunk.reasoning:
                        is_reasoning = True
                        typer.secho(printable(chunk.reasoning), dim=True, nl=False, err=True)
                    if chunk.text:
                        if is_reasoning and not reply:
                            typer.echo("\n", err=True)
                        reply.append(chunk.text)
                        typer.echo(printable(chunk.text), nl=False)
                    finish_reason = chunk.choices[0].finish_reason
            finally:
                typer.echo()
        if finish_reason == "length":
            say("The reply reached the token limit.")


def _converse(conversation: _Conversation, url: str) -> None:
    # Imported late: it is slow to load. Unlike readline, it keeps pasted lines in one message.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    screen = create_output(always_prefer_tty=True)
    session: PromptSession[str] = PromptSession([("bold", "> ")], key_bindings=keys, output=screen)
    typer.secho(f"{one_line(conversation.fields['model'])}. /help lists the commands.", dim=True, err=True)
    asked = ""
    while True:
        try:
            text = session.prompt().strip()
            match text.split(maxsplit=1):
                case []:
                    pass
                case ["/exit" | "/quit"]:
                    return
                case ["/help"]:
                    typer.secho(_HELP, dim=True, err=True)
                case ["/clear"]:
                    conversation.turns, asked = [], ""
                case ["/system", *prompt]:
                    conversation.system = "".join(prompt)
                case ["/retry"] if asked:
                    if conversation.turns and conversation.turns[-1][0] is asked:
                        conversation.turns.pop()
                    conversation.ask(asked)
                case [word] if word.startswith("/") and word[1:].isalpha():
                    say("There is nothing to retry." if word == "/retry" else f"{word} is no command. Try /help.")
                case _:
                    conversation.ask(asked := text)
        except KeyboardInterrupt:
            pass
        except EOFError:
            return
        except CownoseError as error:
            say(describe(error, url))
