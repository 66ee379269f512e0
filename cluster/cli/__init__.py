"""The `cownose` command. Each command imports what is slow to load only when it runs."""

import typer

from cluster.cli.batch_command import batch
from cluster.cli.bench_command import bench
from cluster.cli.chat_command import chat
from cluster.cli.config_command import config
from cluster.cli.serve_command import serve
from cluster.cli.top_command import top

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in serve, config, chat, batch, bench, top:
    app.command()(command)


@app.callback()
def _root() -> None:
    """Cownose serves language models."""


def main() -> None:
    app(prog_name="cownose")
