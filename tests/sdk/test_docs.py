import re
from pathlib import Path

from cownose import ChatRequest, CompletionRequest

DOCS = Path(__file__).parents[2] / "docs"


def test_the_examples_run(url, engines, capsys):
    for example in re.findall(r"```python\n(.*?)```", (DOCS / "sdk.md").read_text(), re.DOTALL):
        exec(example.replace('"http://127.0.0.1:8000"', f'"{url}", api_key="secret"'), {})
    assert capsys.readouterr().out.count("Hello there!") == 4


def test_every_request_field_is_documented():
    page = (DOCS / "api.md").read_text()
    fields = {*ChatRequest.__struct_fields__, *CompletionRequest.__struct_fields__}
    assert {name for name in fields if f"`{name}`" not in page} == set()
