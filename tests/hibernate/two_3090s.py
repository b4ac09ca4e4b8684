"""One start of a server on two RTX 3090s, with the emulator for the card. The first release can run this too.

python two_3090s.py MODEL FOLDER PROMPT_JSON: answers the prompt, parks, and prints what happened.
"""

import json
import sys
from pathlib import Path

from htserve import distributed
from htserve.checkpoint import open_checkpoint
from htserve.hibernate.model_files import ModelFiles
from htserve.hibernate.store import Store
from htserve.messages import Sampling, Submit
from htserve.planning import Options, make_plan, parse_cards
from htserve.runtime.memory import Memory
from htserve.runtime.residency import Residency
from htserve.runtime.runner import Runner
from htserve.scheduling.scheduler import Scheduler
from htserve.text.masks import MaskFactory
from tests.emulator import EmulatedGpu

IS_FIRST_RELEASE = hasattr(Memory, "shard")
OPTIONS = Options(rank_auto_reserve_mib=22_800, speculative_algorithm="none")  # makes a small model fill a card

checkpoint, folder, prompt = open_checkpoint(Path(sys.argv[1])), Path(sys.argv[2]), json.loads(sys.argv[3])
cards, gpu = parse_cards("RTX 3090,RTX 3090"), EmulatedGpu()
plan = make_plan(checkpoint, cards, OPTIONS, Store(folder).splits(checkpoint.files))
(rank,) = plan.ranks
solo = (distributed.Group if IS_FIRST_RELEASE else distributed.Communicator).solo()
memory = Memory(plan, rank, gpu)
runner = Runner(memory.shard(solo) if IS_FIRST_RELEASE else memory.context(solo), solo, MaskFactory(checkpoint))
residency = Residency(plan, ModelFiles(plan.files), memory, solo, gpu, folder, lambda message: None)
boot, image = residency.boot()
scheduler, outputs = Scheduler(plan), []
scheduler.import_cache(image)
scheduler.submit(Submit(1, prompt, 3, Sampling(temperature=0.0, top_logprobs=0)))
while not scheduler.is_idle:
    if step := scheduler.next_step():
        runner.launch(step)
    else:
        outputs += scheduler.complete(runner.collect())
residency.park(scheduler.export_cache())
report = {
    "ranks_afresh": len(make_plan(checkpoint, cards, OPTIONS).ranks),
    "boot": boot,
    "n_cached": outputs[-1].n_cached,
    "tokens": [token for output in outputs for token in output.tokens],
    "logprobs": [step.chosen for output in outputs for step in output.logprobs],
}
print(json.dumps(report))
