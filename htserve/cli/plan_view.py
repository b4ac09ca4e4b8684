"""A plan as people read it, and as `htserve plan --json` gives it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import asdict
from rich.console import Console
from rich.table import Table
from rich.text import Text

from htserve.checkpoint.projectors import TENSOR_PREFIXES
from htserve.planning.figures import GIB, server_ram_bytes
from htserve.planning.plan import Plan, RankPlan


def print_replicas(plans: Sequence[Plan], console: Console) -> None:
    for index, plan in enumerate(plans):
        if len(plans) > 1:
            console.print(Text("\n" * (index > 0) + f"Replica {index}", "bold"))
        print_plan(plan, console)


def replicas_json(plans: Sequence[Plan]) -> dict[str, Any]:
    """The first's summary, so that a script that knows of no replicas reads on."""
    return plan_json(plans[0]) | ({"replicas": list(map(plan_json, plans))} if len(plans) > 1 else {})


def print_plan(plan: Plan, console: Console) -> None:
    table = Table("Memory, GiB", box=None, pad_edge=False, header_style="dim")
    columns = [_sizes(rank, plan.offloads) for rank in plan.ranks]
    for title in columns[0]:
        table.add_column(title, justify="right")
    for rank, sizes in zip(plan.ranks, columns, strict=True):
        table.add_row(Text(_place(rank)), *(f"{n_bytes / GIB:.2f}" for n_bytes in sizes.values()))

    lines = [
        f"Context {plan.context_length:,} tokens, {plan.total_pages * plan.page_tokens:,} in all ({plan.kv_dtype}); "
        f"{plan.total_running} request{'s' * (plan.total_running > 1)} at once; {_drafting(plan)}"
    ]
    if plan.offloads:
        lines += _offloading(plan)
    if plan.estimate:
        lines.append(
            f"Estimated, not measured: {float(f'{plan.estimate.decode:.3g}'):,g} tok/s decoding without drafts, "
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
        "split": _split_kind(plan),
        "kv_spread": plan.context_parallel,
        "kv_cache_dtype": plan.kv_dtype,
        "context_length": plan.context_length,
        "max_total_tokens": plan.total_pages * plan.page_tokens,
        "max_running_requests": plan.total_running,
        "speculative_algorithm": plan.drafter,
        "reads_images": plan.models.vision is not None,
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
        "host_bytes": rank.offload.host_bytes,
        "cpu_stage_bytes": sum(map(len, rank.layout.panel_runs)),
    }


def _sizes(rank: RankPlan, offloads: bool) -> dict[str, int]:
    budget = rank.budget
    sizes = {"weights": budget.weights, "cache": budget.expert_cache + budget.stream_buffers}
    if not offloads:
        del sizes["cache"]
    return sizes | {
        "workspace": budget.workspace,
        "passes": budget.activations + budget.graphs + budget.tables,
        "states": budget.states,
        "KV": budget.kv,
        "reserve": budget.reserve,
        "total": budget.total,
    }


def _offloading(plan: Plan) -> Iterator[str]:
    for rank in plan.ranks:
        offload, card = rank.offload, rank.card
        if not (offload.host and card):
            continue
        cache, streaming, parts = offload.expert_cache, offload.streaming, _read_in_place(rank)
        if cache.blocks:
            parts.append(f"the experts of {len(cache.blocks)} layers, {cache.n_bytes / cache.host_bytes:.0%} cached")
        if streaming.sublayers:
            use = "decoded by the CPU" if offload.cpu_stage else "copied at every step"
            parts.append(f"{len(streaming.sublayers)} sublayers, {use}")
        yield f"In RAM for card {card.index}: {offload.host_bytes / GIB:.1f} GiB ({'; '.join(parts)})"
        link = _rate(card.link, card.link_measured)
        if stage := offload.cpu_stage:
            pace = _rate(streaming.host_bytes / stage.first_row_seconds, stage.measured)
            yield (
                f"The CPU reads {streaming.host_bytes / 1e6:,.0f} MB a step at {pace} with {stage.n_threads} "
                f"thread{'s' * (stage.n_threads > 1)}; a prefill pass copies them over the link of {link}"
            )
        elif n_bytes := cache.token_bytes + streaming.host_bytes:
            yield f"About {n_bytes / 1e6:,.0f} MB a token cross its link of {link}"
    yield f"Needs {(plan.pinned_bytes + server_ram_bytes(len(plan.ranks))) / GIB:.1f} GiB of free RAM"


def _rate(bytes_per_second: float, measured: bool) -> str:
    return f"{bytes_per_second / 1e9:.3g} GB/s ({'measured' if measured else 'assumed'})"


def _read_in_place(rank: RankPlan) -> list[str]:
    offload = rank.offload
    in_buffers = offload.expert_cache.host_bytes + offload.streaming.host_bytes
    tower = {parts[0].offset for name, parts in rank.layout.matrices.items() if name.startswith(TENSOR_PREFIXES)}
    tower_bytes = sum(len(run) for run in offload.host if run.start in tower)
    sizes = {"the embedding": offload.host_bytes - in_buffers - tower_bytes, "the vision tower": tower_bytes}
    return [name for name, n_bytes in sizes.items() if n_bytes]


def _place(rank: RankPlan) -> str:
    place = f"{rank.card.index}: {rank.card.name}" if rank.card else f"CPU {rank.index}"
    return place + f", node {rank.node}" * bool(rank.node)


def _split_kind(plan: Plan) -> str:
    if plan.pipeline_parallel:
        return "grid" if plan.stage_ratios else "layers"
    return "experts" if plan.dp_attention else "tensors" if len(plan.ranks) > 1 else "none"


def _split(plan: Plan) -> str:
    if plan.pipeline_parallel:
        n_layers = ", ".join(str(len(plan.ranks[stage.start].layers_of("target"))) for stage in plan.stages)
        widths = ", ".join(str(len(stage)) for stage in plan.stages)
        return f" in stages of {n_layers}" + f", split by tensors over {widths} ranks" * bool(plan.stage_ratios)
    if len(plan.ranks) == 1:
        return ""
    if plan.dp_attention:
        return f" with data-parallel attention, and experts by {','.join(f'{share:g}' for share in plan.ratio)}"
    return f" split by tensors{', KV spread' if plan.context_parallel else ''}"


def _drafting(plan: Plan) -> str:
    if plan.drafter == "none":
        return "no drafts"
    name = plan.models.draft.title if plan.models.draft else "n-gram"
    tree = f", with {plan.draft_topk} guesses at each" * (plan.draft_topk > 1)
    return f"{name} drafts {'up to ' * (len(plan.draft_depths) > 1)}{plan.draft_depths[-1]}{tree}"
