"""What a replica's ranks have reported of their work, summed over the sets of ranks that it has had."""

from msgspec.structs import replace

from htserve.messages import Fetched, Load, Loading, total


class Readings:
    def __init__(self) -> None:
        self.loading: dict[int, Loading] = {}  # each rank's latest report
        self.fetched = Fetched()
        self.n_saturated = 0
        self._latest = self._earlier = Load()  # of the present ranks, and the totals of those that are gone

    @property
    def load(self) -> Load:
        return total([self._latest, self._earlier])

    def follow(self, load: Load) -> None:
        self._latest = load

    def lose_ranks(self) -> None:
        gauges = dict.fromkeys(("running", "waiting", "used_pages", "cached_pages", "missing_pages"), 0)
        self._latest, self._earlier = Load(), replace(self.load, evicted_pages=0, **gauges)
        self.loading = {}
