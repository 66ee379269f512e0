"""The `cownose` command."""

import typer

from cluster.cli.serve_command import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(serve)


@app.callback()
def _root() -> None:
    """Cownose serves language models."""


def main() -> None:
    app(prog_name="cownose")
