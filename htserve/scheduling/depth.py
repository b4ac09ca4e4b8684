"""How many tokens a decode step drafts: the depth with the most expected tokens a second."""

from dataclasses import dataclass, field

from htserve.planning.plan import Plan

MEMORY = 0.97  # what a step leaves of a request's earlier evidence
SERVER_PACE = 0.03  # how far one try moves the server's rate
MISS_PACE = 0.05  # how far one step moves the time that a row's misses take
PROBE_SHARE = 0.01  # of decode time may be lost to trying other depths
MIN_PROBE_STEPS, MAX_PROBE_STEPS = 12, 100  # between two such tries


@dataclass(slots=True)
class Runs:
    """Fading counts of how far a step's drafts get.

    First drafts are counted apart, since n-gram drafts come in long runs or not at all.
    """

    first_hits: float = 0.0
    first_tries: float = 0.0
    later_hits: float = 0.0
    later_tries: float = 0.0

    def record(self, depth: int, n_hits: int) -> None:
        n_tries = min(n_hits + 1, depth)
        self.first_hits = MEMORY * self.first_hits + min(n_hits, 1)
        self.first_tries = MEMORY * self.first_tries + min(n_tries, 1)
        self.later_hits = MEMORY * self.later_hits + max(n_hits - 1, 0)
        self.later_tries = MEMORY * self.later_tries + max(n_tries - 1, 0)

    def add_expected(self, gains: list[float], prior: float) -> None:
        """Adds to `gains[i]` the chance that draft i is a hit. The prior weighs as much as one try."""
        chance = (self.first_hits + prior) / (self.first_tries + 1)
        later = (self.later_hits + chance) / (self.later_tries + 1)
        for index in range(len(gains)):
            gains[index] += chance
            chance *= later


@dataclass(slots=True)
class Acceptance:
    """A request's. A draft that was never offered was not accepted either, but its row fetched no experts."""

    accepted: Runs = field(default_factory=Runs)
    offered: Runs = field(default_factory=Runs)


def prior_cost(plan: Plan, bucket: int, depth: int) -> float:
    """A step's time in arbitrary units. A GPU takes 8 rows for the price of one, and 64 for 2.2 times that."""
    n_rows = bucket * (depth * plan.draft_topk + 1)
    verify, draft = (1 + 0.021 * max(n_rows - 8, 0), 0.04) if plan.device == "cuda" else (1 + 0.15 * (n_rows - 1), 0.1)
    return verify + depth * (draft if plan.models.draft else 0.005)


class DepthChooser:
    def __init__(self, plan: Plan) -> None:
        self._depths = plan.draft_depths
        self._bucket = plan.bucket
        self._seconds = {b: {depth: prior_cost(plan, b, depth) for depth in self._depths} for b in plan.buckets}
        self._tried: set[tuple[int, int]] = set()
        self._measured: set[tuple[int, int]] = set()
        self._previous: tuple[int, int] | None = None  # the bucket and depth of the step before
        self._rate = 0.7  # the server's recent acceptance of first drafts
        self._miss_seconds = 0.0  # of a row, lately: a rejected draft fetches its experts like any other
        self._topk = plan.draft_topk
        self._since_probe = 0
        self._probe_deeper = False

    def choose(self, batch: list[Acceptance]) -> int:
        if len(self._depths) == 1:
            return self._depths[0]
        bucket = self._bucket(len(batch))
        gains, offers = [0.0] * self._depths[-1], [0.0] * self._depths[-1]
        for acceptance in batch:
            acceptance.accepted.add_expected(gains, self._rate)
            if self._miss_seconds:
                acceptance.offered.add_expected(offers, 1.0)
        speeds = {}
        for depth, seconds in self._seconds[bucket].items():
            n_tokens, n_live_rows = len(batch) + sum(gains[:depth]), len(batch) + self._topk * sum(offers[:depth])
            speeds[depth] = n_tokens / (seconds + n_live_rows * self._miss_seconds)
        depth = self._probe(bucket, speeds, max(speeds, key=speeds.__getitem__))
        self._tried.add((bucket, depth))
        return depth

    def _probe(self, bucket: int, speeds: dict[int, float], best: int) -> int:
        """Now and then a neighbour of the best depth, in case its time or the acceptance has changed."""
        at = self._depths.index(best)
        neighbours = [depth for depth in self._depths[max(at - 1, 0) : at + 2] if depth != best]
        for depth in (best, *neighbours):
            if (bucket, depth) not in self._tried:
                return depth
        self._since_probe += 1
        other = neighbours[-1 if self._probe_deeper else 0]
        n_steps_to_pay = (speeds[best] / speeds[other] - 1) / PROBE_SHARE
        if self._since_probe < min(max(n_steps_to_pay, MIN_PROBE_STEPS), MAX_PROBE_STEPS):
            return best
        self._since_probe, self._probe_deeper = 0, not self._probe_deeper
        return other

    def record_drafts(self, acceptance: Acceptance, depth: int, n_drafted: int, n_accepted: int) -> None:
        acceptance.accepted.record(depth, n_accepted)
        acceptance.offered.record(depth, n_drafted)
        if depth:
            self._rate += SERVER_PACE * (min(n_accepted, 1) - self._rate)

    def record_time(
        self, batch_size: int, depth: int, n_drafted: int, seconds: float, miss_seconds: float = 0.0
    ) -> None:
        """Contexts grow and clocks drift, which changes all depths alike. Only a switch of depth compares two.

        Misses vary too much from step to step for that, so their time is averaged apart. It is that of the live rows:
        each request's own, and the `n_drafted` of all requests with their leaves.
        """
        self._miss_seconds += MISS_PACE * (miss_seconds / (batch_size + self._topk * n_drafted) - self._miss_seconds)
        seconds = max(seconds - miss_seconds, seconds / 10)  # the link may be quicker than the plan has it
        if seconds <= 0:
            return
        bucket = self._bucket(batch_size)
        times = self._seconds[bucket]
        surprise = seconds / times[depth]
        if self._previous is None or self._previous[0] != bucket:
            changed, factor = self._depths, surprise
        elif self._previous[1] == depth:
            changed, factor = self._depths, _damped(surprise)
        else:
            changed, factor = (depth,), _damped(surprise) if (bucket, depth) in self._measured else min(surprise, 2)
        for other in changed:
            times[other] *= factor
        self._previous = bucket, depth
        self._measured.add(self._previous)

    def record_break(self) -> None:
        """The next step serves other contexts, so its time cannot be compared with the last."""
        self._previous = None


def _damped(surprise: float) -> float:
    """A hiccup only ever slows a step, so one that is much faster than expected is believed at once."""
    return surprise if surprise < 0.8 else float(min(surprise, 2.0) ** 0.3)
