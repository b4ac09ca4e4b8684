#!/usr/bin/env python3
"""Counts the tokens that a step yields with chains and trees of drafts. It runs on the CPU, and times nothing.

tokens_per_step.py MODEL PROMPTS 15x1 7x2 [--temperature 1] [--top-k 0] [--top-p 1] [--max-tokens 96] [--drafter FILE]

PROMPTS is a JSON list of texts. 7x2 is --speculative-num-steps 7 with --speculative-eagle-topk 2.
"""

import argparse
import json
from pathlib import Path

from htserve.checkpoint import open_checkpoint
from htserve.distributed import Communicator
from htserve.messages import Sampling, Submit
from htserve.planning import Options, make_plan
from htserve.planning.companions import with_companions
from htserve.runtime.runner import Runner
from htserve.runtime.solo import load_solo
from htserve.scheduling.scheduler import Scheduler
from htserve.text.masks import MaskFactory
from htserve.text.tokenizer import load_tokenizer


def count(model: Path, options: Options, submits: list[Submit]) -> tuple[int, int]:
    """The tokens that decode steps gave, and how many of them were drafts."""
    checkpoint, solo = with_companions(open_checkpoint(model), options), Communicator.solo()
    plan = make_plan(checkpoint, [], options)
    runner, scheduler = Runner(load_solo(checkpoint, plan, None), solo, MaskFactory(checkpoint)), Scheduler(plan)
    n_tokens = 0
    for submit in submits:  # one at a time, so that every shape sees the same text
        scheduler.submit(submit)
        while not scheduler.is_idle:
            if step := scheduler.next_step():
                runner.launch(step)
            else:
                n_tokens += sum(len(output.tokens) for output in scheduler.complete(runner.collect()))
    return n_tokens - len(submits), scheduler.load.accepted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("shapes", nargs="+")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--drafter")
    flags = parser.parse_args()

    tokenizer, submits = load_tokenizer(open_checkpoint(flags.model)), []
    for id, text in enumerate(json.loads(flags.prompts.read_text())):
        sampling = Sampling(temperature=flags.temperature, top_k=flags.top_k, top_p=flags.top_p, seed=id)
        submits.append(Submit(id, tokenizer.encode(text), flags.max_tokens, sampling, list(tokenizer.end_tokens)))
    for shape in flags.shapes:
        depth, topk = map(int, shape.split("x"))
        options = Options(
            device="cpu",
            max_running_requests=1,
            speculative_draft_model_path=flags.drafter,
            speculative_num_steps=depth,
            speculative_eagle_topk=topk,
        )
        n_tokens, n_accepted = count(flags.model, options, submits)
        n_steps = n_tokens - n_accepted
        print(f"{shape}: {n_tokens / n_steps:.2f} tokens a step ({n_tokens} in {n_steps})", flush=True)


if __name__ == "__main__":
    main()
