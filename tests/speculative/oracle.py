"""The drafts of llama.cpp f5e6915 for the builders' drafters. Older builds cannot run them, so they are kept in a file.

python -m tests.speculative.oracle, with that commit's llama-server first on PATH, writes the file again.
"""

import itertools
import json
import os
import re
import tempfile
from pathlib import Path

from tests import llama_cpp
from tests.builders.drafters import CASES, N_VOCAB, build_drafter
from tests.builders.synthetic import build_quick

RECORD = Path(__file__).with_name("llama_cpp_drafts.json")
PROMPTS = [[256 + step * index % 61 for index in range(length)] for step, length in ((7, 2), (11, 45), (17, 90))]
DEPTH, N_STEPS, MAX_TOKENS = 9, 3, 40
# It cuts a prompt in two for a checkpoint, and then gives EAGLE-3's row at the cut the prompt's last state.
WHOLE_PROMPTS = "--ctx-checkpoints", "0"
CHANCE = re.compile(r"draft candidate +0, pos +\d+: +\d+ \( *([\d.]+)\)")
ROW = re.compile(r"ubatch_print: +\d+: id = +(\d+) ")


def build_target(path):
    return build_quick(path, n_vocab=N_VOCAB, noise=1.0, quant="F32", mtp=False)


def first_steps(target, drafter, kind, prompt):
    """For each: the last token and its drafts, and the drafts' probabilities where the log has them."""
    flags = "--spec-type", f"draft-{kind}", "--model-draft", drafter, "--spec-draft-n-max", str(DEPTH), "--verbose"
    flags += WHOLE_PROMPTS
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        with llama_cpp.server(target, *flags, "-ctkd", "f32", "-ctvd", "f32", "--log-file", log.name) as http:
            body = {"prompt": prompt, "n_predict": MAX_TOKENS, "temperature": 0}
            http.post("/completion", json=body).raise_for_status()
        parts = log.read().split("generate_draft")[: N_STEPS + 1]
    return [
        {"window": list(map(int, ROW.findall(after)[: DEPTH + 1])), "chances": list(map(float, CHANCE.findall(before)))}
        for before, after in itertools.pairwise(parts)
    ]


if __name__ == "__main__":
    os.environ["LLAMA_BATCH_DEBUG"] = "2"  # logs the tokens of every pass
    with tempfile.TemporaryDirectory() as folder:
        target, lines = build_target(Path(folder, "target.gguf")), []
        for case in CASES:
            drafter, kind = build_drafter(Path(folder, f"{case}.gguf"), case), case.partition("-")[0]
            lines.append(f'"{case}": {json.dumps([first_steps(target, drafter, kind, it) for it in PROMPTS])}')
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
