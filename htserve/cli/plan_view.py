"""A plan as people read it, and as `htserve plan --json` gives it."""

from pathlib import Path
from typing import Any

from msgspec.structs import asdict
from rich.console import Console
from rich.table import Table
from rich.text import Text

from htserve.planning.figures import GIB
from htserve.planning.plan import Plan, RankPlan


def print_plan(plan: Plan, console: Console) -> None:
    table = Table("Memory, GiB", box=None, pad_edge=False, header_style="dim")
    for title in ("weights", "workspace", "passes", "states", "KV", "reserve", "total"):
        table.add_column(title, justify="right")
    for rank in plan.ranks:
        budget = rank.budget
        passes = budget.activations + budget.graphs + budget.tables
        sizes = (budget.weights, budget.workspace, passes, budget.states, budget.kv, budget.reserve, budget.total)
        table.add_row(Text(_place(rank)), *(f"{n_bytes / GIB:.2f}" for n_bytes in sizes))

    lines = [
        f"Context {plan.context_length:,} tokens, {plan.n_pages * plan.page_tokens:,} in all ({plan.kv_dtype}); "
        f"{plan.max_running} request{'s' * (plan.max_running > 1)} at once; {_drafting(plan)}"
    ]
    if plan.estimate:
        lines.append(
            f"Estimated, not measured: {plan.estimate.decode:,.0f} tok/s decoding without drafts, "
            f"{round(plan.estimate.prefill, -2):,.0f} tok/s prefill"
        )
    title = f"{Path(plan.files[0]).name}: {plan.target.architecture}, {plan.target.n_layers} layers{_split(plan)}"
    console.print(Text(title, "bold"), soft_wrap=True)
    console.print(table)
    console.print(Text("\n".join(lines)), soft_wrap=True)
    for reason in plan.reasons:
        console.print(Text(reason, "dim"), soft_wrap=True)


def plan_json(plan: Plan) -> dict[str, Any]:
    """The summary that docs/planning.md promises to scripts."""
    return {
        "files": list(plan.files),
        "architecture": plan.target.architecture,
        "device": plan.device,
        "split": "layers" if plan.pipeline_parallel else "tensors" if len(plan.ranks) > 1 else "none",
        "kv_spread": plan.context_parallel,
        "kv_cache_dtype": plan.kv_dtype,
        "context_length": plan.context_length,
        "max_total_tokens": plan.n_pages * plan.page_tokens,
        "max_running_requests": plan.max_running,
        "speculative_algorithm": plan.drafter,
        "ranks": [_rank_json(rank) for rank in plan.ranks],
        "estimated_tokens_per_second": plan.estimate and {k: round(v) for k, v in asdict(plan.estimate).items()},
        "reasons": list(plan.reasons),
    }


def _rank_json(rank: RankPlan) -> dict[str, Any]:
    card = rank.card
    return {
        "card": card and {"index": card.index, "uuid": card.uuid, "name": card.name, "free_bytes": card.free_bytes},
        "n_layers": len(rank.layers_of("target")),
        "bytes": asdict(rank.budget),
    }


def _place(rank: RankPlan) -> str:
    return f"{rank.card.index}: {rank.card.name}" if rank.card else f"CPU {rank.index}"


def _split(plan: Plan) -> str:
    if plan.pipeline_parallel:
        return f" in stages of {', '.join(str(len(rank.layers_of('target'))) for rank in plan.ranks)}"
    if len(plan.ranks) == 1:
        return ""
    return f" split by tensors{', KV spread' if plan.context_parallel else ''}"


def _drafting(plan: Plan) -> str:
    if plan.drafter == "none":
        return "no drafts"
    name = "MTP" if plan.drafter == "mtp" else "n-gram"
    return f"{name} drafts {'up to ' * (len(plan.draft_depths) > 1)}{plan.draft_depths[-1]}"
