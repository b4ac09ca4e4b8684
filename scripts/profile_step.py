#!/usr/bin/env python3
"""Time one rank's steps on the card, without the server, and say which kernels take the time.

    profile_step.py MODEL decode:1x0 decode:8x3@30000 prefill:4096 [--rank-tp-ratio 2,1,1]

decode:BxD is a step of B requests with D drafts each, decode:B has none, and decode:BxDs drafts from the shortlist.
prefill:N is a pass of N tokens. @C puts C tokens before either.
With a ratio it times rank 0 alone, with its exchanges left out.
Kernels overlap on newer cards, so each is charged the time from the end of the one before it to its own end.
"""

import argparse
import itertools
import re
import statistics
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from htserve.checkpoint import open_checkpoint
from htserve.cuda import Gpu
from htserve.distributed import Communicator
from htserve.messages import Admit, Chunk, Decode, ListTiles, MapPages, Prefill, Sampling, Step
from htserve.planning import Options, find_cards, make_plan
from htserve.planning.companions import with_companions
from htserve.runtime.runner import Runner
from htserve.runtime.solo import load_solo
from htserve.text.masks import MaskFactory

N_STEPS = 12
CASE = re.compile(r"(decode|prefill):(\d+)(?:x(\d+)(s)?)?(?:@(\d+))?")


def start(model: Path, options: Options):
    checkpoint, gpu = with_companions(open_checkpoint(model), options), Gpu()
    plan = make_plan(checkpoint, find_cards(), options)
    ctx = load_solo(checkpoint, plan, gpu)
    runner = Runner(ctx, Communicator.solo(), MaskFactory(checkpoint))
    ctx.weights.calibrate()
    gpu.finish()
    runner.capture()
    return plan, runner


def steps(plan, case: str, sampling: Sampling) -> tuple[list[Step], Step]:
    """What sets the case up, and the step to repeat."""
    kind, size, depth, short, context = CASE.fullmatch(case).groups()
    batch_size, n_new = (int(size), 128) if kind == "decode" else (1, int(size))
    length = int(context or 0) + n_new
    limit = length + 3 * N_STEPS * plan.max_window
    n_pages = -(-limit // plan.page_tokens)
    prefills = []
    for req_index in range(batch_size):
        tokens = np.random.default_rng(req_index).integers(256, 4000, length).tolist()
        pages = MapPages(req_index, 0, list(range(req_index * n_pages, (req_index + 1) * n_pages)))
        setup = [Admit(req_index, req_index, tokens, length, 0, limit, sampling, [], None), pages]
        boundaries = [
            *range(0, length - n_new, plan.chunk_tokens),
            *range(length - n_new, length, plan.chunk_tokens),
            length,
        ]
        chunks = [Chunk(req_index, first, stop, stop == length) for first, stop in itertools.pairwise(boundaries)]
        n_last = -(-n_new // plan.chunk_tokens)  # the new tokens go in one pass
        passes = [Prefill([chunk]) for chunk in chunks[:-n_last]]
        passes.append(Prefill(chunks[-1:], chunks[-n_last:-1]))
        prefills += [Step([] if index else setup, work) for index, work in enumerate(passes)]
    if kind == "prefill":
        return prefills[:-1], prefills[-1]
    prefills[-1].setup.append(ListTiles(list(range(plan.n_shortlist_tiles))))
    return prefills, Step([], Decode(list(range(batch_size)), int(depth or 0), bool(short)))


def run(runner: Runner, work: list[Step]) -> list[float]:
    for step in work:
        runner.launch(step)
    return [runner.collect().seconds for _ in work]


def drafting_ms(plan, runner: Runner, work: Decode) -> float:
    """Drafting commits nothing, so it can be repeated alone."""
    step = runner.decode_steps[plan.bucket(len(work.req_indices)), work.n_drafts]
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(N_STEPS):
        step.draft(work.shortlisted)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / N_STEPS


def kernel_times(runner: Runner, step: Step) -> list[tuple[str, int, float]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(runner, [step])
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    microseconds, calls, previous = Counter(), Counter(), events[0].time_range.start
    for event in events:
        microseconds[event.name] += event.time_range.end - max(previous, event.time_range.start)
        microseconds["(idle)"] += max(event.time_range.start - previous, 0)
        calls[event.name] += 1
        previous = event.time_range.end
    return [(name, calls[name], total) for name, total in microseconds.most_common()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--rank-tp-ratio", type=lambda text: tuple(map(float, text.split(","))))
    parser.add_argument("--device", choices=["cuda", "cuda+cpu"], default="cuda")
    parser.add_argument("--cpu-offload-gb", type=float, help="with cuda+cpu, the size of the CPU's stage")
    parser.add_argument("--kv-cache-dtype", default="f16")
    parser.add_argument("--max-total-tokens", type=int, default=49152)
    parser.add_argument("--speculative-algorithm", default="auto")
    parser.add_argument("--speculative-num-steps", type=int)
    parser.add_argument("--speculative-draft-model-path")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--kernels", type=int, default=12, help="how many to list for each case")
    args = parser.parse_args()
    for case in args.cases:
        if not CASE.fullmatch(case):
            parser.error(f"{case!r} is not a case. Write decode:B[xD[s]][@C] or prefill:N[@C], such as decode:8x3.")
    options = Options(
        rank_tp_ratio=args.rank_tp_ratio,
        rank_gpu_id=("0",) * len(args.rank_tp_ratio or [1]),
        device=args.device,
        cpu_offload_gb=args.cpu_offload_gb,
        kv_cache_dtype=args.kv_cache_dtype,
        context_length=min(32768, args.max_total_tokens),
        speculative_algorithm=args.speculative_algorithm,
        speculative_num_steps=args.speculative_num_steps,
        speculative_draft_model_path=args.speculative_draft_model_path,
        max_total_tokens=args.max_total_tokens,
    )
    plan, runner = start(args.model, options)
    print(torch.cuda.get_device_name())
    for case in args.cases:
        setup, step = steps(plan, case, Sampling(args.temperature, top_k=20, top_p=0.95))
        is_decode = isinstance(step.work, Decode)
        run(runner, setup)
        seconds = run(runner, [step] * N_STEPS if is_decode else [step, *setup, step])
        drafting = f", of which drafting {drafting_ms(plan, runner, step.work):.3f}" if is_decode else ""
        print(
            f"{case}: {1e3 * (statistics.median(seconds) if is_decode else seconds[-1]):.3f} ms{drafting}", flush=True
        )
        if args.kernels:
            run(runner, [] if is_decode else setup)
            for name, calls, total in kernel_times(runner, step)[: args.kernels]:
                print(f"    {total / 1e3:8.3f} ms {calls:5} x {total / max(calls, 1):7.1f} us  {name[:70]}")


if __name__ == "__main__":
    main()
