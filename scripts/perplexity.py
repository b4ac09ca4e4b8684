#!/usr/bin/env python3
"""A model's perplexity on a text through each of the device's matmul paths, against the fp32 twins.

perplexity.py MODEL TEXT_FILE [--windows 8] [--kv-cache-dtype q8_0 q4_0] [--device cpu]
"""

import argparse
from pathlib import Path

import torch

from htserve.checkpoint import Checkpoint, open_checkpoint
from htserve.cuda import Gpu
from htserve.distributed import Communicator
from htserve.layers.quantization.gguf.int8.product import int8_launches
from htserve.messages import Admit, Chunk, MapPages, Sampling
from htserve.planning import Options, find_cards, make_plan
from htserve.runtime.model import Model
from htserve.runtime.solo import load_solo
from htserve.specs.caches import KV_FORMATS
from htserve.text.tokenizer import load_tokenizer

WINDOW = 512


def perplexity(
    checkpoint: Checkpoint,
    windows: list[list[int]],
    gpu: Gpu | None,
    tiled: bool,
    kv_dtype: str,
    int8: bool = False,
    twins: bool = False,
) -> float:
    """`int8` forces it on every kind of matrix that may use it, however small."""
    options = Options(
        device="cuda" if gpu else "cpu",
        gguf_kernels="twins" if twins else "htserve",
        context_length=2 * WINDOW,
        speculative_algorithm="none",
        kv_cache_dtype=kv_dtype,
    )
    plan = make_plan(checkpoint, find_cards()[:1], options)
    ctx = load_solo(checkpoint, plan, gpu)
    model, requests, logprobs = Model(ctx, Communicator.solo()), ctx.requests, []
    ctx.weights.calibrate()
    for linear in ctx.weights.tolerating_int8():
        linear.use_int8(int8_launches(gpu.target)[0] if int8 else None)
    requests.map_pages(MapPages(0, 0, list(range(WINDOW // plan.page_tokens))))
    for tokens in windows:
        requests.admit(Admit(0, 0, tokens, len(tokens), 0, len(tokens) + 1, Sampling(), [], None))
        batch, _, _ = ctx.batches.prefill([Chunk(0, 0, WINDOW, False)], tiled)
        logprobs.append(model.logprobs(model.forward(batch).final, requests.upload(tokens[1:]))[:, 0, 1])
    return torch.cat(logprobs).mean().neg().exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    quantized = [name for name, kv_format in KV_FORMATS.items() if kv_format.quantized]
    parser.add_argument("--kv-cache-dtype", nargs="*", choices=quantized, default=quantized, help="to compare with f16")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    checkpoint, gpu = open_checkpoint(args.model), Gpu() if args.device == "cuda" else None
    tokens = load_tokenizer(checkpoint).encode(args.text.read_text(encoding="utf-8"))
    windows = [tokens[start : start + WINDOW + 1] for start in range(0, len(tokens) - WINDOW, WINDOW)][: args.windows]
    reference = perplexity(checkpoint, windows, None, False, "f16", twins=True)
    print(f"{'fp32 twins':28}{reference:9.4f}")
    on_card = {
        "decode kernels": (True, "f16"),
        "prefill, cuBLAS": (False, "f16"),
        "prefill, int8": (False, "f16", True),
    }
    paths = on_card if gpu else {"CPU": (False, "f16")}
    paths |= {f"{'decode kernels' if gpu else 'CPU'}, {dtype} KV": (bool(gpu), dtype) for dtype in args.kv_cache_dtype}
    for name, path in paths.items():
        got = perplexity(checkpoint, windows, gpu, *path)
        print(f"{name:28}{got:9.4f}{got / reference - 1:+9.3%}")


if __name__ == "__main__":
    main()
