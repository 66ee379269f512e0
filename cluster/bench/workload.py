"""Makes requests of chosen lengths from a seed."""

import random
from typing import Any

import msgspec
from msgspec import Struct

from cluster.bench.sender import Post

# After a space, each is one token in the common vocabularies, so no tokenizer is needed and all servers get one text.
_WORDS = """
about after again air all also and animal answer any area around ask away back be because before begin between big
black body book both box boy bring build but by call can car carry change child city class close cold color come could
country cut day deep do dog door down draw each early earth east eat end enough even every eye face fall family far fast
father field find fire first fish follow food for form found free friend from full game get girl give go good great
green ground group grow half hand hard have he head hear help here high hold home horse hot hour house how idea if in
into it just keep kind king know land large last late learn leave letter life light like line list little live long look
low make man many map mean men might mind money more morning most mother move much music must name near need never new
next night north not now number of off often old on once only open or other our out over own page paper part people
place plan plant play point power question rain read real red right river road rock room run same say school sea see
set she ship short show side small so some song sound south stand star start state still stop story street strong sun
table take talk tell than that the their then there they thing think this time to together town tree true try turn
under up use very voice walk want watch water way we week well west what when where white who why will wind with wood
word work world would write year you young
""".split()  # noqa: SIM905


class Workload(Struct, frozen=True, kw_only=True):
    model: str
    prompt_tokens: tuple[int, int]
    """The least and the most, after any shared prefix and before any chat template."""
    output_tokens: tuple[int, int]
    prefix_tokens: int = 0
    prefixes: int = 1
    chat: bool = True
    extra_body: dict[str, Any] = {}
    """Beats the fields that are set here. A null removes one."""

    def posts(self, count: int, seed: int, run: int = 0) -> list[Post]:
        """Runs with one seed have the same lengths, to be comparable, but other words, to miss the prefix cache."""
        lengths, words = random.Random(seed), random.Random(f"{seed} {run}")
        prefixes = [words.choices(_WORDS, k=self.prefix_tokens) for _ in range(self.prefixes)]
        posts = []
        for _ in range(count):
            prompt = lengths.choice(prefixes) + words.choices(_WORDS, k=lengths.randint(*self.prompt_tokens))
            posts.append(self._post(" ".join(prompt), lengths.randint(*self.output_tokens)))
        return posts

    def _post(self, prompt: str, max_tokens: int) -> Post:
        body = {
            "model": self.model,
            **({"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}),
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True} if self.extra_body.get("stream", True) else None,
            **self.extra_body,
        }
        path = "/v1/chat/completions" if self.chat else "/v1/completions"
        return Post(path, msgspec.json.encode({name: value for name, value in body.items() if value is not None}))
