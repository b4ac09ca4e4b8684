"""What goes when the snapshots exceed their disk budget."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from htserve.hibernate.manifest import Identity, Manifest

HALF_LIFE_SECONDS = 7 * 86_400  # of a parked conversation's worth


def cuts(manifests: Sequence[Manifest], budget_bytes: int) -> dict[Identity, Manifest | None]:
    """What is left of each snapshot that must shrink, or None if nothing is.

    Weights go first, the oldest first, since the model's file has them too. Then whole snapshots go, by their worth.
    """
    left: dict[Identity, Manifest | None] = {}
    excess = sum(manifest.n_bytes for manifest in manifests) - budget_bytes
    for manifest in sorted(manifests, key=lambda manifest: manifest.parked_at):
        if excess > 0 and (lean := _without_weights(manifest)) != manifest:
            left[manifest.identity] = lean if lean.n_tokens else None
            excess -= manifest.n_bytes - lean.n_bytes
    for manifest in sorted(manifests, key=_log_worth):
        if excess > 0:
            left[manifest.identity] = None
            excess -= _without_weights(manifest).n_bytes
    return left


def _without_weights(manifest: Manifest) -> Manifest:
    return replace(manifest, shards=tuple(replace(shard, weights=None) for shard in manifest.shards))


def _log_worth(manifest: Manifest) -> float:
    """Its tokens, which would have to be computed again, halved for each half-life of its age."""
    return math.log2(1 + manifest.n_tokens) + manifest.parked_at.timestamp() / HALF_LIFE_SECONDS
