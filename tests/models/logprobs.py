"""Holds the logprobs of a reply, from a `Driver` or from a server, to those of a transformers model."""

import httpx
import torch

from tests.builders import models
from tests.comparing import assert_finite, max_error
from tests.serving import HTSERVE, placed, serving
from tests.twins import unrounded

TWINS, KERNELS = 0.02, 0.06  # how far a logprob may be off
SERVED = KERNELS if torch.cuda.is_available() else TWINS


def reference_rows(model, prompt, tokens):
    """[tokens, vocabulary]: the model's logprobs in the place of each of `tokens`, which follow `prompt`."""
    return models.logits(model, prompt + tokens[:-1]).log_softmax(-1)[len(prompt) - 1 :]


def logprob_error(model, prompt, tokens, steps):
    """`steps` has pairs of token and logprob for each generated token."""
    rows = reference_rows(model, prompt, tokens)
    assert len(steps) == len(tokens) and all(steps), "a token has no logprobs"
    expected = [row[token].item() for row, step in zip(rows, steps, strict=True) for token, _ in step]
    expected += rows.amax(1).tolist()  # so that the likeliest token cannot be left out
    got = [logprob for step in steps for _, logprob in step] + [max(pair[1] for pair in step) for step in steps]
    return max_error(got, expected)


def reply_error(model, prompt, reply):
    steps = [[(token, step.chosen), *step.top] for token, step in zip(reply.tokens, reply.logprobs, strict=True)]
    return logprob_error(model, prompt, reply.tokens, steps)


def completion_error(model, prompt, completion):
    (choice,) = completion["choices"]
    tokens, logprobs = choice["token_ids"], choice["logprobs"]
    steps = [
        [(token, chosen), *((int(key.removeprefix("token_id:")), logprob) for key, logprob in top.items())]
        for token, chosen, top in zip(tokens, logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    ]
    return logprob_error(model, prompt, tokens, steps)


def serving_split(path, *flags, command=HTSERVE, **options):
    """A fixed depth keeps the windows, and so the CPU's rounding, the same from run to run."""
    flags = *placed(*flags), "--max-running-requests", 4, "--speculative-num-steps", 3
    return serving(path, *flags, command=unrounded(path, command), **options)


def complete(server, prompt, **fields):
    """A completion with all that `completion_error` reads."""
    body = {"prompt": prompt, "max_tokens": 12, "ignore_eos": True, "logprobs": 3, "temperature": 1, "seed": 1}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, **fields}
    response = httpx.post(f"{server.url}/v1/completions", json=body, timeout=300, trust_env=False)
    completion = response.raise_for_status().json()
    assert_finite(completion["choices"][0]["logprobs"]["token_logprobs"])
    return completion
