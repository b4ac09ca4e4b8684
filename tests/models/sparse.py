"""What tests of the sparse models share: above all, a comparison with transformers that allows for near ties."""

import httpx
import numpy as np
import torch

from tests.builders import models
from tests.serving import serving

TWINS, KERNELS = 0.02, 0.06  # how far a logprob may be off
NUDGE, N_NUDGES, MAX_TIES = 0.005, 192, 12  # a nudge is a few times what rounding leaves in a router's input
# DeepSeek's own head sizes, which take the attention kernel's halved path.
REAL_LATENT = {
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "hidden_size": 160,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def prompt_of(length):
    return np.random.default_rng(length).integers(0, 590, length).tolist()


class NearTies:
    """Makes a transformers model settle chosen near ties between experts the other way, by nudging a router's input."""

    def __init__(self, model):
        self.routers = [module for name, module in model.model.named_modules() if name.endswith("mlp.gate")]
        self.inputs, self.nudges = {}, []

    def __enter__(self):
        self.hooks = [router.register_forward_pre_hook(self.nudge) for router in self.routers]
        return self

    def __exit__(self, *error):
        for hook in self.hooks:
            hook.remove()

    def nudge(self, router, arguments):
        x = self.inputs[router] = arguments[0].flatten(0, -2).clone()
        for its_router, row, nudge in self.nudges:
            x[row] += nudge if its_router is router else 0
        return x

    def candidates(self):
        """The nudges that change a choice of the last pass, closest ties first.

        Each is the smallest that does, since it also disturbs the chosen experts' weights.
        """
        found, generator = [], torch.Generator().manual_seed(0)
        for router in self.routers:
            x = self.inputs[router]
            sizes = torch.linspace(0, NUDGE, N_NUDGES)[:, None, None] * x.std(1, keepdim=True)
            nudges = torch.randn(N_NUDGES, *x.shape, generator=generator) * sizes
            before, after = (router.forward(rows)[2].sort().values for rows in (x, (x + nudges).flatten(0, 1)))
            flips = (after.unflatten(0, (N_NUDGES, -1)) != before).any(2).int()
            for row in flips.any(0).nonzero()[:, 0]:
                found.append((flips[:, row].sum().item(), (router, row, nudges[flips[:, row].argmax(), row])))
        return [nudge for _, nudge in sorted(found, key=lambda entry: -entry[0])]


def assert_matches(model, prompt, tokens, tops, tolerance):
    """`tops` has pairs of token and logprob for each generated token, and every one must be the model's.

    Where two experts nearly tie, fp16 rounding may choose the other, which moves logprobs by tenths. So the model may
    settle such ties either way.
    """

    def errors():
        rows = models.logits(model, prompt + tokens).log_softmax(-1)[len(prompt) - 1 : -1]
        return torch.stack([row[token] - got for row, top in zip(rows, tops, strict=True) for token, got in top])

    with NearTies(model) as ties:
        for _ in range(MAX_TIES):
            if (worst := (least := errors()).abs().max()) < tolerance:
                return
            for nudge in ties.candidates():
                ties.nudges.append(nudge)
                if errors().norm() < 0.9 * least.norm():
                    break
                ties.nudges.pop()
            else:
                break
    raise AssertionError(f"a logprob is off by {worst:.3f}, with {len(ties.nudges)} ties settled the other way")


def assert_reply_matches(model, prompt, reply, tolerance):
    assert_matches(model, prompt, reply.tokens, [step.top for step in reply.logprobs], tolerance)


def serving_split(path, flag, ratio, *flags):
    """A fixed depth keeps the windows, and so the CPU's rounding, the same from run to run."""
    n_ranks = ratio.count(",") + 1
    place = ("--rank-gpu-id", ",".join("0" * n_ranks)) if torch.cuda.is_available() else ("--device", "cpu")
    return serving(path, flag, ratio, *flags, *place, "--max-running-requests", 4, "--speculative-num-steps", 3)


def complete(server, prompt):
    body = {"prompt": prompt, "max_tokens": 12, "ignore_eos": True, "logprobs": 3, "temperature": 1, "seed": 1}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=300, trust_env=False).raise_for_status().json()


def assert_server_matches(server, model, prompt):
    (choice,) = complete(server, prompt)["choices"]
    tops = [
        [(int(key.removeprefix("token_id:")), logprob) for key, logprob in top.items()]
        for top in choice["logprobs"]["top_logprobs"]
    ]
    assert_matches(model, prompt, choice["token_ids"], tops, KERNELS if torch.cuda.is_available() else TWINS)
