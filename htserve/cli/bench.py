"""`htserve bench`: times any OpenAI-compatible server on the same work, from the client's side."""

import random
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

from htserve.cli.client import Client, Refused
from htserve.errors import UserError

PROMPT_IDS = range(256, 4000)  # ordinary tokens in every vocabulary


class Case(NamedTuple):
    n_prompt: int
    n_output: int
    n_clients: int = 1
    temperature: float = 0.0
    n_repeats: int = 3


class Speed(NamedTuple):
    """Tokens a second. With several clients, `decode` is all their output over all the time, prefill included."""

    prefill: float
    decode: float  # 0 for a case that only prefills


WARM_UP = Case(128, 16, n_repeats=1)
CASES = {
    "decode": Case(128, 256),
    "decode-sampled": Case(128, 256, temperature=0.7),
    "decode-8": Case(128, 256, n_clients=8, n_repeats=2),
    "prefill-4k": Case(4096, 1),
    "prefill-200": Case(200, 1),
    "decode-at-30k": Case(30_000, 256, n_repeats=1),
}


def bench(flags: Namespace) -> None:
    names = flags.cases or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        raise UserError(f"There is no case {unknown[0]!r}. Choose from {', '.join(CASES)}.")
    client = Client(flags.url, flags.api_key, flags.model)
    measure(client, WARM_UP)
    print(f"{'tokens a second':16}{'prefill':>10}{'decode':>10}")
    for name in names:
        try:
            speed = measure(client, CASES[name])
            print(f"{name:16}{speed.prefill:10.0f}{f'{speed.decode:.1f}' if speed.decode else '-':>10}", flush=True)
        except Refused as error:
            print(f"{name:16}not measured: {error}", flush=True)


def measure(client: Client, case: Case, rng: random.Random | None = None) -> Speed:
    """The medians of the case's repeats. Prompts are random ids, and without `rng` new ones, so no cache helps."""
    model, rng = client.model(), rng or random.Random()
    speeds = [
        measure_prompts(client, model, case, [rng.choices(PROMPT_IDS, k=case.n_prompt) for _ in range(case.n_clients)])
        for _ in range(case.n_repeats)
    ]
    return Speed(median(speed.prefill for speed in speeds), median(speed.decode for speed in speeds))


def measure_prompts(client: Client, model: str, case: Case, prompts: list[list[int]]) -> Speed:
    """One for each of the case's clients."""
    with ThreadPoolExecutor(case.n_clients) as pool:
        sent, first, last = zip(*pool.map(lambda prompt: _times(client, model, case, prompt), prompts), strict=True)
    prefill = case.n_clients * case.n_prompt / (max(first) - min(sent))
    if case.n_clients > 1:
        return Speed(prefill, case.n_clients * case.n_output / (max(last) - min(sent)))
    return Speed(prefill, (case.n_output - 1) / (last[0] - first[0]) if case.n_output > 1 else 0.0)


def _times(client: Client, model: str, case: Case, prompt: list[int]) -> tuple[float, float, float]:
    """When the request was sent, and when its first and last tokens came."""
    body = {"model": model, "prompt": prompt, "max_tokens": case.n_output, "ignore_eos": True}
    body |= {"temperature": case.temperature, "top_k": 20, "top_p": 0.95}
    sent, arrivals, n_output = time.perf_counter(), [], 0
    for chunk in client.stream("/v1/completions", body):
        if chunk.get("choices"):
            arrivals.append(time.perf_counter())
        n_output = (chunk.get("usage") or {}).get("completion_tokens", n_output)
    if n_output != case.n_output:
        raise Refused(f"The server gave {n_output} of the {case.n_output} tokens asked for. Is its context too short?")
    return sent, arrivals[0], arrivals[-1]
