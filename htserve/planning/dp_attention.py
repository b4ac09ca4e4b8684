"""The split for data-parallel attention: every rank holds the whole model, but for the target's experts."""

from htserve.errors import UserError
from htserve.planning.plan import Card
from htserve.planning.problem import Problem
from htserve.planning.splits import Split, apportion, is_expert
from htserve.specs.tensors import file_bytes


def dp_attention_split(problem: Problem, cards: tuple[Card | None, ...]) -> Split:
    """Unless a ratio is given, the experts even out the cards' memory, since every rank has as many KV pages."""
    expert_bytes = file_bytes(filter(is_expert, problem.groups))
    if not expert_bytes:
        raise UserError("--enable-dp-attention deals out experts, and this model has none. Use --dp-size alone.")
    if len(cards) == 1:
        raise UserError("--enable-dp-attention needs two ranks or more. Give it more cards, or --rank-tp-ratio 1,1.")
    frees = problem.usable_shares(cards)
    # Water-filling: experts go to the roomiest cards, until each of those has the same bytes `left`.
    ascending = sorted(frees)
    left = max((sum(ascending[-n:]) - expert_bytes) / n for n in range(1, len(cards) + 1))
    evening = tuple(apportion(100, [max(free - left, 0) for free in frees], least=1))
    ratio = problem.options.ratios.get("--rank-tp-ratio") or ((1,) * len(cards) if len(set(frees)) == 1 else evening)
    return Split(cards, ratio, dp_attention=True)
