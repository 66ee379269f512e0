"""Writes docs/settings.md: `python -m cluster.cli.reference > docs/settings.md`."""

import msgspec
from msgspec import inspect

from cluster.cli.flags import Setting, settings

_INTRODUCTION = """\
# Settings

<!-- Written by `python -m cluster.cli.reference > docs/settings.md`. Edit the config structs, not this page. -->

Each setting of a model is a flag of `cownose serve` and `cownose config`, and a key of an entry in `args.models` of a
Serve config. Roles need a Serve config. The address, the number of replicas and the API keys belong to the server:
see [deployment](deployment.md).

| Key | Flag | Default | Meaning |
|---|---|---|---|
"""


def settings_page() -> str:
    return _INTRODUCTION + "".join(_row(setting) for setting in settings())


def _row(setting: Setting) -> str:
    flag, default, meaning = f"`{setting.flag} {setting.placeholder}`", "unset", setting.description
    if setting.default is msgspec.NODEFAULT:
        flag, default = f"`{setting.flag}`", "required"
    elif setting.default is not None:
        default = f"`{msgspec.json.encode(setting.default).decode()}`".replace('"', "")
    match setting.kind:
        case inspect.BoolType():
            flag = f"`{setting.flag}`, `--no-{setting.flag[2:]}`"
        case inspect.DictType():
            flag, meaning = f"{flag}, repeated", f"{meaning} In a config, a mapping."
        case inspect.StructType(fields=fields):
            meaning += f" Its keys: {', '.join(f'`{field.name}`' for field in fields)}."
    cells = [f"`{setting.name}`", flag, default, meaning]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


if __name__ == "__main__":
    print(settings_page(), end="")
