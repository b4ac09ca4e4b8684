#!/usr/bin/env python3
"""Trains a small EAGLE-3 or DFlash drafter on a model's own replies, and writes it as llama.cpp's converter would.

train_drafter.py MODEL PROMPTS OUTPUT.gguf [--kind eagle3] [--replies 300] [--steps 600]

PROMPTS is a JSON list of texts, each as the chat template renders it. This is for small models and for trying drafters
out: it keeps every token's features in RAM, and trains on the CPU.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu

from htserve.checkpoint import Checkpoint, open_checkpoint
from htserve.distributed import Communicator
from htserve.layers.decoder import Decoder
from htserve.messages import Admit, Chunk, MapPages, Sampling, Submit
from htserve.planning import Options, make_plan
from htserve.runtime.runner import Runner
from htserve.runtime.solo import load_solo
from htserve.scheduling.scheduler import Scheduler
from htserve.text.masks import MaskFactory
from htserve.text.tokenizer import load_tokenizer

CONTEXT, REPLY_TOKENS, BATCH = 1024, 96, 4
HEAD_DIM, ROPE_BASE, EPS = 64, 10_000.0, 1e-6
BLOCK_SIZE, N_ANCHORS = 8, 12  # DFlash's rows, and the windows that a sample trains at once
N_UNROLLED = 3  # EAGLE-3's drafts in training


class Sample(NamedTuple):
    tokens: Tensor
    n_prompt: int
    features: Tensor  # the target's taps, side by side
    best: Tensor  # its likeliest token after each


class Target:
    def __init__(self, checkpoint: Checkpoint) -> None:
        options = Options(device="cpu", context_length=CONTEXT, max_running_requests=16, speculative_algorithm="none")
        self.checkpoint, self.plan, solo = checkpoint, make_plan(checkpoint, [], options), Communicator.solo()
        self.ctx = ctx = load_solo(checkpoint, self.plan, None)
        self.embedding, self.head = (ctx.weights.linear(name).dequantize() for name in ("token_embd", "output"))
        n_layers = ctx.target.n_layers
        self.taps = [max(1, n_layers // 4), n_layers // 2, n_layers - 1]
        self._runner, self._decoder = Runner(ctx, solo, MaskFactory(checkpoint)), Decoder(ctx, solo)

    def samples(self, prompts: list[str], n_replies: int) -> list[Sample]:
        tokenizer, scheduler = load_tokenizer(self.checkpoint), Scheduler(self.plan)
        encoded = [tokens for tokens in map(tokenizer.encode, prompts) if len(tokens) + REPLY_TOKENS < CONTEXT]
        texts = [list(encoded[index % len(encoded)]) for index in range(n_replies)]
        for id, prompt in enumerate(texts):
            scheduler.submit(Submit(id, list(prompt), REPLY_TOKENS, Sampling(0.8, seed=id), list(tokenizer.end_tokens)))
        lengths = list(map(len, texts))
        while not scheduler.is_idle:
            if step := scheduler.next_step():
                self._runner.launch(step)
                continue
            for output in scheduler.complete(self._runner.collect()):
                texts[output.id] += output.tokens
        return [self._read(text, n_prompt) for text, n_prompt in zip(texts, lengths, strict=True)]

    def _read(self, tokens: list[int], n_prompt: int) -> Sample:
        requests = self.ctx.requests
        requests.admit(Admit(0, 0, tokens, len(tokens), 0, CONTEXT, Sampling(), [], None))
        requests.map_pages(MapPages(0, 0, list(range(CONTEXT // self.plan.page_tokens))))
        batch, _, _ = self.ctx.batches.prefill([Chunk(0, 0, len(tokens), False)], tiled=False)
        ((*tapped, hidden),) = self._decoder([batch], self.taps)
        return Sample(torch.tensor(tokens), n_prompt, torch.cat(tapped, 1), (hidden @ self.head.T).argmax(1))


def linear(n_inputs: int, n_outputs: int) -> nn.Linear:
    return nn.Linear(n_inputs, n_outputs, bias=False)


class Block(nn.Module):
    """Its attributes have GGUF's names. With `qwen`, heads are normed and RoPE pairs their halves."""

    def __init__(self, n_embd: int, n_inputs: int, qwen: bool) -> None:
        super().__init__()
        self.qwen = qwen
        self.attn_norm, self.ffn_norm = nn.RMSNorm(n_embd, EPS), nn.RMSNorm(n_embd, EPS)
        self.attn_q, self.attn_k, self.attn_v = (linear(n_inputs, n_embd) for _ in range(3))
        self.attn_q_norm, self.attn_k_norm = (nn.RMSNorm(HEAD_DIM, EPS) if qwen else nn.Identity() for _ in range(2))
        self.attn_output, self.ffn_down = linear(n_embd, n_embd), linear(2 * n_embd, n_embd)
        self.ffn_gate, self.ffn_up = linear(n_embd, 2 * n_embd), linear(n_embd, 2 * n_embd)

    def kv(self, inputs: Tensor, positions: Tensor) -> Tensor:
        keys = self._rotated(self.attn_k_norm(self._heads(self.attn_k(inputs))), positions)
        return torch.stack([keys, self._heads(self.attn_v(inputs))])

    def forward(self, x: Tensor, inputs: Tensor, positions: Tensor, kv: Tensor, seen: Tensor) -> Tensor:
        queries = self._rotated(self.attn_q_norm(self._heads(self.attn_q(inputs))), positions)
        x = x + self.attn_output(scaled_dot_product_attention(queries, *kv, seen).transpose(0, 1).flatten(1))
        normed = self.ffn_norm(x)
        return x + self.ffn_down(silu(self.ffn_gate(normed)) * self.ffn_up(normed))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None] * ROPE_BASE ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        a, b = x.chunk(2, -1) if self.qwen else (x[..., 0::2], x[..., 1::2])
        turned = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
        return torch.cat(turned, -1) if self.qwen else torch.stack(turned, -1).flatten(-2)


class Eagle3(nn.Module):
    """Its head has the tokens that the replies hold. It learns from its own states too, as it will draft from them."""

    def __init__(self, target: Target, samples: list[Sample]) -> None:
        super().__init__()
        n_vocab, n_embd = target.embedding.shape
        self.embedding, self.keys = target.embedding, {"target_hidden_size": n_embd}
        self.register_buffer("d2t", torch.cat([it.best[it.n_prompt - 1 :] for it in samples]).unique())
        self.t2d = torch.full((n_vocab,), -100).index_put_((self.d2t,), torch.arange(len(self.d2t)))
        self.fc, self.blk = linear(3 * n_embd, n_embd), nn.ModuleList([Block(n_embd, 2 * n_embd, qwen=False)])
        self.blk[0].attn_norm_2, self.output_norm = nn.RMSNorm(n_embd, EPS), nn.RMSNorm(n_embd, EPS)
        self.output = linear(n_embd, len(self.d2t))
        self.output.weight.data = target.head[self.d2t].clone()

    def forward(self, sample: Sample) -> Tensor:
        """In round i, row p makes its i-th draft: it sees the true rows up to p, and its own earlier ones."""
        (block,), tokens, n_rows = self.blk, sample.tokens, len(sample.tokens) - N_UNROLLED
        rows, x, caches, losses = torch.arange(n_rows), self.fc(sample.features[:n_rows]), [], []
        for turn in range(N_UNROLLED):
            inputs = torch.cat([block.attn_norm(self.embedding[tokens[rows + turn + 1]]), block.attn_norm_2(x)], 1)
            caches.append(block.kv(inputs, rows + turn))
            if not turn:  # only the reply's rows go on
                kept = rows >= min(sample.n_prompt - 1, n_rows - 1)
                seen, rows, x, inputs = rows <= rows[kept, None], rows[kept], x[kept], inputs[kept]
            else:
                seen = torch.cat([seen, rows == rows[:, None]], 1)
            x = block(x, inputs, rows + turn, torch.cat(caches, 2), seen)
            logits, wanted = self.output(self.output_norm(x)), self.t2d[sample.best[rows + turn + 1]]
            losses.append(cross_entropy(logits, wanted, reduction="sum") / len(rows))
        return torch.stack(losses).mean()


class DFlash(nn.Module):
    """It shares the target's embedding and head. The rarest token is its mask."""

    def __init__(self, target: Target, samples: list[Sample]) -> None:
        super().__init__()
        n_vocab, n_embd = target.embedding.shape
        counts = Counter(token for sample in samples for token in sample.tokens.tolist())
        self.embedding, self.head, self.keys = target.embedding, target.head, {"block_size": BLOCK_SIZE}
        self.mask_token = min(reversed(range(n_vocab)), key=counts.__getitem__)
        self.fc, self.blk = linear(3 * n_embd, n_embd), nn.ModuleList(Block(n_embd, n_embd, True) for _ in range(2))
        self.enc, self.output_norm = nn.ModuleDict({"output_norm": nn.RMSNorm(n_embd, EPS)}), nn.RMSNorm(n_embd, EPS)

    def forward(self, sample: Sample) -> Tensor:
        n_tokens = len(sample.tokens)
        anchors = torch.randint(min(sample.n_prompt, n_tokens - 2), n_tokens - 1, (N_ANCHORS,))
        window, offset = torch.cartesian_prod(torch.arange(N_ANCHORS), torch.arange(BLOCK_SIZE)).T
        positions, context = anchors[window] + offset, self.enc.output_norm(self.fc(sample.features))
        seen = torch.cat([torch.arange(n_tokens) < anchors[window, None], window == window[:, None]], 1)
        x = self.embedding[sample.tokens[anchors[window]].where(offset == 0, self.mask_token)]
        for block in self.blk:
            inputs = block.attn_norm(x)
            kv = torch.cat([block.kv(context, torch.arange(n_tokens)), block.kv(inputs, positions)], 2)
            x = block(x, inputs, positions, kv, seen)
        scored = (offset > 0) & (positions < n_tokens)
        logits, wanted = self.output_norm(x[scored]) @ self.head.T, sample.best[positions[scored] - 1]
        return (cross_entropy(logits, wanted, reduction="none") * 0.8 ** offset[scored]).mean()


KINDS: dict[str, type[Eagle3 | DFlash]] = {"eagle3": Eagle3, "dflash": DFlash}


def train(model: nn.Module, samples: list[Sample], n_steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=n_steps, pct_start=0.1)
    for step in range(1, n_steps + 1):
        loss = torch.stack([model(sample) for sample in random.sample(samples, BATCH)]).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


def write(model: Eagle3 | DFlash, kind: str, target: Target, path: Path) -> None:
    writer, n_embd = gguf.GGUFWriter(path, kind), target.embedding.shape[1]
    counts = {"block_count": len(model.blk), "context_length": target.plan.target.context_length, **model.keys}
    counts |= {
        "embedding_length": n_embd,
        "feed_forward_length": 2 * n_embd,
        "attention.head_count": n_embd // HEAD_DIM,
    }
    for key, count in counts.items():
        writer.add_uint32(f"{kind}.{key}", count)
    writer.add_array(f"{kind}.target_layers", target.taps)
    writer.add_layer_norm_rms_eps(EPS)
    writer.add_rope_freq_base(ROPE_BASE)
    for key, field in gguf.GGUFReader(target.checkpoint.files[0]).fields.items():
        if key.startswith("tokenizer.") and "mask_token" not in key:
            writer.add_key_value(key, field.contents(), *field.types)
    if isinstance(model, DFlash):
        writer.add_mask_token_id(model.mask_token)
    for name, values in model.state_dict().items():
        writer.add_tensor(name, values.numpy().astype(np.float16) if values.dim() == 2 else values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "model", "prompts", "output":
        parser.add_argument(name, type=Path)
    parser.add_argument("--kind", choices=KINDS, default="eagle3")
    parser.add_argument("--replies", type=int, default=300, help="to sample from the model")
    parser.add_argument("--steps", type=int, default=600, help=f"of {BATCH} replies each")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    with torch.no_grad():
        target = Target(open_checkpoint(args.model))
        samples = target.samples(json.loads(args.prompts.read_text(encoding="utf-8")), args.replies)
    model = KINDS[args.kind](target, samples)
    train(model, samples, args.steps)
    write(model, args.kind, target, args.output)


if __name__ == "__main__":
    main()
