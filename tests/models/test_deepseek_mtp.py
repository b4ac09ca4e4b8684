"""DeepSeek's MTP layer against its equations, written out over the file's tensors with keys and values expanded."""

import math

import gguf
import pytest
import torch
from torch.nn.functional import silu

from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.comparing import max_error
from tests.driving import Driver
from tests.models.logprobs import KERNELS, TWINS
from tests.models.sparse import Routing, same_experts
from tests.tiers import slow_except

N_DRAFTS = 2


class PlainMtp:
    def __init__(self, path, config, routing):
        self.config, self.routing, prefix = config, routing, f"blk.{config.num_hidden_layers}."
        self.w = {
            tensor.name.removeprefix(prefix).removesuffix(".weight"): torch.tensor(
                gguf.dequantize(tensor.data, tensor.tensor_type), dtype=torch.float64
            )
            for tensor in gguf.GGUFReader(path).tensors
            if tensor.name.startswith(prefix)
        }

    def __call__(self, tokens, previous):
        """The last token's normed state and logits, given each token and the state before it."""
        w = self.w
        embedded = self.norm(w["nextn.embed_tokens"][tokens], "nextn.enorm")
        x = torch.cat([embedded, self.norm(previous, "nextn.hnorm")], 1) @ w["nextn.eh_proj"].T
        x = (x + self.attention(self.norm(x, "attn_norm")))[-1]
        x = x + self.experts(self.norm(x, "ffn_norm"))
        x = self.norm(x, "nextn.shared_head_norm")
        return x, x @ w["nextn.shared_head_head"].T

    def norm(self, x, name):
        return x / (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt() * self.w[name]

    def rotated(self, x):
        n_tokens, n_dims = x.shape
        frequencies = self.config.rope_parameters["rope_theta"] ** (-torch.arange(0, n_dims, 2).double() / n_dims)
        turns = torch.exp(1j * torch.arange(n_tokens)[:, None] * frequencies)
        return torch.view_as_real(torch.complex(x[:, 0::2], x[:, 1::2]) * turns).flatten(1)

    def attention(self, x):
        w, config, heads = self.w, self.config, []
        queries = self.norm(x @ w["attn_q_a"].T, "attn_q_a_norm") @ w["attn_q_b"].T
        latent, shared_key = (x @ w["attn_kv_a_mqa"].T).tensor_split([config.kv_lora_rank], 1)
        latent, future = self.norm(latent, "attn_kv_a_norm"), torch.full((len(x), len(x)), -math.inf).triu(1)
        for head, query in enumerate(queries.chunk(config.num_attention_heads, 1)):
            plain, turning = query.tensor_split([config.qk_nope_head_dim], 1)
            q = torch.cat([plain, self.rotated(turning)], 1)
            k = torch.cat([latent @ w["attn_k_b"][head], self.rotated(shared_key)], 1)
            heads.append((q @ k.T / math.sqrt(q.shape[1]) + future).softmax(1) @ latent @ w["attn_v_b"][head].T)
        return torch.cat(heads, 1) @ w["attn_output"].T

    def experts(self, x):
        """It chooses by the engine's logits, which must be near its own, so that a tie falls the same way."""
        w, config = self.w, self.config
        logits = w["ffn_gate_inp"] @ x
        scores, ((engines_logits,), _) = logits.sigmoid(), self.routing.find(logits[None])
        merit = (engines_logits.sigmoid() + w["exp_probs_b.bias"]).tolist()
        groups = [group.tolist() for group in torch.arange(len(merit)).chunk(config.n_group)]
        groups.sort(key=lambda group: sum(sorted(merit[expert] for expert in group)[-2:]))
        allowed = [expert for group in groups[-config.topk_group :] for expert in group]
        chosen = sorted(allowed, key=merit.__getitem__)[-config.num_experts_per_tok :]
        y = w["ffn_down_shexp"] @ (silu(w["ffn_gate_shexp"] @ x) * (w["ffn_up_shexp"] @ x))
        for expert in chosen:
            hidden = silu(w["ffn_gate_exps"][expert] @ x) * (w["ffn_up_exps"][expert] @ x)
            y += (
                config.routed_scaling_factor
                * scores[expert]
                / scores[chosen].sum()
                * w["ffn_down_exps"][expert]
                @ hidden
            )
        return y


@pytest.mark.parametrize("on_kernels", slow_except([False, True], False))
def test_drafts_have_the_logits_of_the_plain_layer(tmp_path, gpu, routers, on_kernels):
    """The layer's cache is filled by prefill chunks and by verified windows, and its second draft follows its first."""
    path, calls = tmp_path / "model.gguf", []
    model = models.build("deepseek2", path, quantized=True, mtp_vocabulary=True, config={"num_hidden_layers": 2})
    options = {"speculative_algorithm": "mtp", "speculative_num_steps": N_DRAFTS, "max_running_requests": 1}
    driver = Driver(path, gpu if on_kernels else None, changes={"chunk_tokens": 16}, **options)
    drafter = driver.runner._model._drafter
    sample = drafter._sample

    def spy(logits, batch, *outputs):
        if (seq := batch.host_seqs[0]).n_live:
            calls.append((seq.position, batch.tokens[0].item(), logits[0, : model.config.vocab_size].cpu()))
        sample(logits, batch, *outputs)

    drafter._sample = spy
    prompt = prompt_of(25)
    tokens = prompt + driver.generate(prompt, 7).tokens
    tolerance = KERNELS if on_kernels else TWINS
    with same_experts(model, routers, tolerance):
        trunk = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0].double()
    plain = PlainMtp(path, model.config, Routing(routers, tolerance))
    before = torch.cat([torch.zeros_like(trunk[:1]), trunk])
    assert len(calls) >= 8
    for (position, _, first), (next_position, draft, second) in zip(calls[:8:2], calls[1:8:2], strict=True):
        known = position + 1
        state, logits = plain(tokens[:known], before[:known])
        _, next_logits = plain([*tokens[:known], draft], torch.cat([before[:known], state[None]]))
        assert next_position == known
        assert max_error(first, logits) < tolerance and max_error(second, next_logits) < tolerance
