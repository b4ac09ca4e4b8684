"""What a server offers, as its routes see it: one model, or a library (`library.py`)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Protocol

from fastapi import Depends, Request
from prometheus_client.registry import Collector

from htserve.engine import Engine, State, Unavailable
from htserve.planning.plan import Plan
from htserve.server.profiles import Profile
from htserve.server.service import Service

ModelState = Literal[State, "parked", "broken"]


class Listing(NamedTuple):
    name: str
    file: Path
    profile: Profile
    plans: Sequence[Plan]  # of its replicas; none until something has needed them, and likewise the next
    engine: Engine | None
    fault: str | None = None  # why it is broken
    aliases: tuple[str, ...] = ()

    @property
    def state(self) -> ModelState:
        return state_of(self.engine) if self.engine else "broken" if self.fault else "parked"


class Models(Protocol):
    created: int

    @property
    def sole_engine(self) -> Engine | None:
        """The one whose health is the server's. A library has none, since one model's fault harms no other."""

    @property
    def engines(self) -> Sequence[Engine]: ...
    @property
    def metrics(self) -> Collector: ...

    async def service(self, name: object) -> Service:
        """Loads no weights. Raises `ApiError` for a name that is not offered, and `Unavailable` for a broken model."""

    async def current(self) -> Service:
        """For a question about the server that names no model."""

    async def listings(self, *, planned: bool = False) -> list[Listing]:
        """The default comes first, and then those that chat. With `planned`, plans every one that has no plan."""

    def n_queued(self, service: Service) -> int:
        """The requests that wait for its model to get its turn."""

    async def start(self) -> None: ...
    async def failed(self) -> str: ...
    async def stop(self) -> None: ...


class OneModel(Models):
    """It answers to any name."""

    def __init__(self, service: Service) -> None:
        self._service, self._engine = service, service.engine
        self.created = service.created

    @property
    def sole_engine(self) -> Engine:
        return self._engine

    @property
    def engines(self) -> Sequence[Engine]:
        return [self._engine]

    @property
    def metrics(self) -> Collector:
        return self._service.meter.registry

    async def service(self, name: object) -> Service:
        return self._service

    async def current(self) -> Service:
        return self._service

    async def listings(self, *, planned: bool = False) -> list[Listing]:
        engine = self._engine
        return [Listing(self._service.model, Path(engine.plan.files[0]), self._service.profile, engine.plans, engine)]

    def n_queued(self, service: Service) -> int:
        return 0

    async def start(self) -> None:
        await self._engine.start()

    async def failed(self) -> str:
        return await self._engine.failed()

    async def stop(self) -> None:
        try:
            await self._engine.stop()
        finally:
            self._service.close()


def state_of(engine: Engine) -> ModelState:
    return "parked" if engine.on_demand and engine.state == "asleep" and not engine.pids else engine.state


async def listing_of(service: Service, models: Models) -> Listing:
    for listing in await models.listings():
        if listing.name == service.model:
            return listing
    raise Unavailable(f"The file of {service.model} has just been removed.")


async def _models(request: Request) -> Models:
    models: Models = request.app.state.models
    return models


Offered = Annotated[Models, Depends(_models)]


async def _named(models: Offered, model: str | None = None) -> Service:
    return await (models.service(model) if model else models.current())


Named = Annotated[Service, Depends(_named)]  # by ?model=
