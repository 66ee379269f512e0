"""The routing policies on a real server with two engines, over HTTP: `python -m benchmarks.routing_server`."""

import argparse
import asyncio
import time

import httpx

from benchmarks.routing_fakes import Prompts
from tests.e2e.servers import KEY, Server, wait_until

POOL_TOKENS = 4096
PREFIX_TOKENS, TAIL_TOKENS, OUTPUT_TOKENS = 768, 8, 4
NUM_PREFIXES = int(0.75 * 2 * POOL_TOKENS / PREFIX_TOKENS)
NUM_CLIENTS = 4
FLAGS = {"cache_aware": (), "round_robin": ("--no-kv-transfer",)}


async def complete(http: httpx.AsyncClient, prompt: list[int]) -> float:
    """Return the share of the prompt that was cached."""
    request = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "seed": 0}
    usage = (await http.post("/v1/completions", json=request)).raise_for_status().json()["usage"]
    return float(usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"])


async def run(http: httpx.AsyncClient, label: str, prompts: Prompts, seconds: float) -> None:
    hits: list[float] = []

    async def client() -> None:
        while time.monotonic() < started_at + seconds:
            hits.append(await complete(http, prompts.next()))

    started_at = time.monotonic()
    await asyncio.gather(*(client() for _ in range(NUM_CLIENTS)))
    rate = len(hits) / (time.monotonic() - started_at)
    print(f"{label}: {rate:.2f} requests/s over {len(hits)}, {sum(hits) / len(hits):.0%} of tokens cached", flush=True)


async def measure(url: str, policy: str, seconds: float) -> None:
    headers = {"authorization": f"Bearer {KEY}"}
    async with httpx.AsyncClient(base_url=url, headers=headers, timeout=300, trust_env=False) as http:
        shared = Prompts(NUM_PREFIXES, PREFIX_TOKENS, TAIL_TOKENS)
        await asyncio.gather(*(complete(http, [*prefix, 1]) for prefix in shared.prefixes))
        await run(http, f"{policy}, shared prefixes", shared, seconds)
        await run(http, f"{policy}, none shared", Prompts(0, PREFIX_TOKENS // 8, TAIL_TOKENS), seconds / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", choices=FLAGS, help="only this one")
    parser.add_argument("--seconds", type=float, default=30, help="with shared prefixes; half as long without")
    arguments = parser.parse_args()
    for policy in [arguments.policy] if arguments.policy else FLAGS:
        flags = "--replicas", 2, "--kv-cache-tokens", POOL_TOKENS, "--routing-policy", policy, *FLAGS[policy]
        with Server(*flags) as server:
            server.ready()
            wait_until(lambda: [engine["state"] for engine in server.engines()] == ["ready"] * 2, 300)
            asyncio.run(measure(server.url, policy, arguments.seconds))


if __name__ == "__main__":
    main()
