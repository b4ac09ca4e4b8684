"""Counts what is served: for the log, for `/status` and for Prometheus."""

from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from htserve.engine import Engine
from htserve.engine.replica import Replica
from htserve.server.reply import Reply

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
REPLICA_GAUGES: list[tuple[str, str, Callable[[Replica], float]]] = [
    ("ready", "1 while a replica serves", lambda replica: replica.condition == "ready"),
    ("requests", "Requests in its hands, running or waiting", lambda replica: len(replica.requests)),
]


class Tokens(Struct, frozen=True):
    """Totals since the server started."""

    prompt: int = 0
    cached: int = 0  # of `prompt`
    generated: int = 0

    def plus(self, reply: Reply) -> "Tokens":
        if reply.first_at == reply.started_at:  # how much of its prompt was cached is not known yet
            return self
        return Tokens(self.prompt + reply.n_prompt, self.cached + reply.n_cached, self.generated + reply.n_generated)


class Meter(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open: dict[Reply, str] = {}  # with its protocol
        self._closed = Tokens()
        self.registry = registry = CollectorRegistry()
        self._requests = Counter("htserve_requests", "Replies by their end", ["protocol", "end"], registry=registry)
        self._first, self._whole = (
            Histogram(f"htserve_{name}_seconds", meaning, buckets=SECONDS, registry=registry)
            for name, meaning in [("first_token", "Time to the first token"), ("reply", "Time to the last token")]
        )
        registry.register(self)

    @property
    def tokens(self) -> Tokens:
        """Replies in flight included, so that the page can show the speed as it is now."""
        tokens = self._closed
        for reply in self._open:
            tokens = tokens.plus(reply)
        return tokens

    def open(self, reply: Reply, protocol: str) -> None:
        self._open[reply] = protocol

    def close(self, reply: Reply) -> None:
        if (protocol := self._open.pop(reply, None)) is None:
            return
        finishes = [choice.finish for choice in reply.choices]
        end = "error" if reply.error else "cancelled" if None in finishes else finishes[0]
        self._closed = self._closed.plus(reply)
        self._requests.labels(protocol, end).inc()

        facts = [f"{reply.n_prompt} in ({reply.n_cached} cached)", f"{reply.n_generated} out"]
        if reply.n_generated:
            self._first.observe(reply.prompt_seconds)
            self._whole.observe(reply.last_at - reply.started_at)
            facts.append(f"first after {reply.prompt_seconds:.2f} s")
        if reply.n_generated and reply.decode_seconds:
            facts.append(f"{(reply.n_generated - 1) / reply.decode_seconds:.1f} tok/s")
        if (load := self._engine.load).drafted:
            facts.append(f"{load.accepted} of {load.drafted} drafts accepted since start")
        self._engine.log.info("%s %s: %s", protocol, end, ", ".join(facts))

    def count_pooled(self, protocol: str, end: str, n_tokens: int, n_cached: int, seconds: float) -> None:
        """A request to a model with pooling, once it has ended."""
        self._closed = Tokens(self._closed.prompt + n_tokens, self._closed.cached + n_cached, self._closed.generated)
        self._requests.labels(protocol, end).inc()
        self._whole.observe(seconds)
        self._engine.log.info("%s %s: %d in (%d cached), %.2f s", protocol, end, n_tokens, n_cached, seconds)

    def collect(self) -> Iterator[Metric]:
        load, fetched, n_pages, tokens = self._engine.load, self._engine.fetched, self._engine.n_pages, self.tokens
        for name, meaning, total in [
            ("prompt_tokens", "Prompt tokens, cached ones included", tokens.prompt),
            ("cached_tokens", "Prompt tokens that came from the prefix cache", tokens.cached),
            ("generated_tokens", "Tokens generated", tokens.generated),
            ("drafted_tokens", "Draft tokens verified", load.drafted),
            ("accepted_tokens", "Draft tokens accepted", load.accepted),
            ("pauses", "Times that a request was preempted for lack of KV cache", load.preempted),
            ("decode_busy_seconds", "The device's time in decode steps", load.busy_seconds),
            ("decode_stalled_seconds", "The device's time waiting for the host between them", load.stalled_seconds),
            ("expert_lookups", "Offloaded experts that decoded tokens chose", fetched.n_chosen),
            ("expert_misses", "Those that the cache on the card lacked", fetched.n_missed),
            ("offload_fetched_bytes", "Offloaded weights that crossed to the cards", fetched.n_bytes),
            ("saturated_values", "Values clipped to fit a matmul's fp16 input", self._engine.n_saturated),
        ]:
            yield CounterMetricFamily(f"htserve_{name}", meaning, total)
        for name, meaning, value in [
            ("running_requests", "Requests being computed", load.running),
            ("waiting_requests", "Requests in the queue", load.waiting),
            ("kv_used_ratio", "The share of the KV cache that running requests hold", load.used_pages / n_pages),
            ("kv_cached_ratio", "The share that is kept for later requests", load.cached_pages / n_pages),
            ("asleep", "1 while the cards are handed back", self._engine.state == "asleep"),
        ]:
            yield GaugeMetricFamily(f"htserve_{name}", meaning, value)
        for name, meaning, read in REPLICA_GAUGES:
            family = GaugeMetricFamily(f"htserve_replica_{name}", meaning, labels=["replica"])
            for index, replica in enumerate(self._engine.replicas):
                family.add_metric([str(index)], read(replica))
            yield family


class Meters(Collector):
    """A library's metrics: those of each model under the same names, with the label `model`."""

    def __init__(self, meters: Mapping[str, Meter]) -> None:
        self._meters = meters

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, meter in self._meters.items():
            for own in meter.registry.collect():
                family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                family.samples += [sample._replace(labels=sample.labels | {"model": name}) for sample in own.samples]
        yield from families.values()
