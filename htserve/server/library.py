"""Many models behind one port. A model is planned when it is first asked for, and again if its files change."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from prometheus_client.registry import Collector

from htserve.checkpoint import Checkpoint
from htserve.engine import Engine, Unavailable
from htserve.engine.journal import ModelLog
from htserve.engine.registry import Registry
from htserve.errors import UserError
from htserve.hibernate.store import Store
from htserve.models import read_model
from htserve.planning.plan import Parking, Plan
from htserve.planning.replicas import plan_replicas
from htserve.planning.room import Room
from htserve.server.catalog import Catalog, Offer, pick
from htserve.server.errors import ApiError
from htserve.server.meter import Meters
from htserve.server.models import Listing, Models
from htserve.server.profiles import Profile
from htserve.server.service import Service
from htserve.server.settings import recommended_sampling
from htserve.server.surveys import Stamps, Survey, checkpoint_of, survey
from htserve.specs import Header
from htserve.standby import Standby
from htserve.text.chat import Chat
from htserve.text.tokenizer import load_tokenizer


@dataclass
class _Known:
    """What has been made of a model's files, as they were under these stamps."""

    stamps: Stamps
    plans: Sequence[Plan] = ()  # of its replicas
    fault: str | None = None
    service: Service | None = None


class Library(Models):
    def __init__(
        self, catalog: Catalog, room: Room, max_running: int, hibernate_dir: Path | None, parking: Parking
    ) -> None:
        self.created = int(time.time())
        self._catalog, self._room, self._hibernate_dir = catalog, room.beside_a_standby(), hibernate_dir
        self._store, self._parking = Store(hibernate_dir) if hibernate_dir else None, parking
        self._registry, self._standby = Registry(self._room.capacity, max_running), Standby()
        self._offers = catalog.offers()
        self._surveys: dict[str, Survey] = {}
        self._known: dict[str, _Known] = {}
        self._opening: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._latest: str | None = None

    @property
    def sole_engine(self) -> None:
        return None

    @property
    def engines(self) -> Sequence[Engine]:
        return [service.engine for service in self._services.values()]

    @property
    def metrics(self) -> Collector:
        return Meters({name: service.meter for name, service in self._services.items()})

    @property
    def _services(self) -> dict[str, Service]:
        return {name: known.service for name, known in self._known.items() if known.service}

    async def service(self, name: object) -> Service:
        offer = await self._find(name or self._catalog.default)
        known = await asyncio.shield(self._prepare(offer, opens=True))  # a client that leaves breaks nothing off
        if not known.service:
            raise Unavailable(f"{offer.model} cannot be served. {known.fault}")
        if known.service.profile.chats:
            self._latest = offer.model
        return known.service.preset(offer.name, offer.defaults)

    async def current(self) -> Service:
        """The chat model that was last asked for, or else the first that can be served."""
        if self._latest:
            with suppress(ApiError, Unavailable):
                return await self.service(self._latest)
        for listing in sorted(await self.listings(), key=lambda it: not it.profile.chats):
            with suppress(ApiError, Unavailable):
                return await self.service(listing.name)
        raise Unavailable("The library has no model that can be served. `htserve models` says why.")

    async def listings(self, *, planned: bool = False) -> list[Listing]:
        offers = self._offers = await asyncio.to_thread(self._catalog.offers)
        for offer in offers if planned else ():
            await asyncio.shield(self._prepare(offer, opens=False))
        surveys = await asyncio.to_thread(lambda: [self._survey(offer) for offer in offers])
        listings = list(map(self._listing, offers, surveys))
        n_defaults = bool(self._catalog.default and pick(offers, self._catalog.default))
        return listings[:n_defaults] + sorted(listings[n_defaults:], key=lambda it: not it.profile.chats)

    def n_queued(self, service: Service) -> int:
        return self._registry.n_waiting(service.engine)

    async def start(self) -> None:
        """Nothing loads before it is asked for."""

    async def failed(self) -> str:
        """No model's failure is the server's."""
        return await asyncio.Future[str]()

    async def stop(self) -> None:
        try:
            await self._registry.stop()
        finally:
            self._standby.close()
            for service in self._services.values():
                service.close()

    async def _find(self, name: object) -> Offer:
        if isinstance(name, str):
            seen = pick(self._offers, name)
            if not seen or not await asyncio.to_thread(os.path.exists, seen.file):
                self._offers = await asyncio.to_thread(self._catalog.offers)
            if offer := pick(self._offers, name):
                return offer
        problem = "The request names no model" if name is None else f"There is no model {name!r:.200}"
        names = ", ".join(offer.name for offer in self._offers) or "none yet"
        raise ApiError(404, f"{problem}. The models are: {names}.", code="model_not_found", param="model")

    def _survey(self, offer: Offer) -> Survey:
        found = self._surveys[offer.model] = survey(offer, self._store, self._surveys.get(offer.model))
        return found

    def _listing(self, offer: Offer, found: Survey) -> Listing:
        """A plan knows better than the headers, since a tower may not fit, but only while its files are the same."""
        known = self._known.get(offer.model, _Known({}))
        engine = known.service.engine if known.service else None
        is_current = known.stamps == found.stamps
        profile = Profile.of(known.plans[0].models) if known.plans and is_current else found.profile
        fault = known.fault if is_current else None
        return Listing(offer.name, offer.file, profile, known.plans, engine, fault, offer.aliases)

    async def _prepare(self, offer: Offer, *, opens: bool) -> _Known:
        """Plans the model, and with `opens` gives it a service. One that is in use stays as it is."""
        async with self._opening[offer.model]:
            stamps = (await asyncio.to_thread(self._survey, offer)).stamps
            known = self._known.setdefault(offer.model, _Known(stamps))
            if known.stamps != stamps and (not known.service or await self._registry.retire(offer.model)):
                if known.service:
                    known.service.close()
                known = self._known[offer.model] = _Known(stamps)
            try:
                if not (known.plans or known.fault):
                    known.plans = await asyncio.to_thread(self._plan, offer)
                if opens and known.plans and not (known.service or known.fault):
                    service = await asyncio.to_thread(self._open, offer, known.plans)
                    await self._registry.add(offer.model, service.engine)
                    known.service = service
            except UserError as error:
                known.fault = str(error)
                ModelLog(offer.model).error("It cannot be served. %s", error)
            except Exception:  # whatever a file holds, the others are still listed and served
                known.fault = "htserve failed to read it. The server's log has the details."
                ModelLog(offer.model).exception("It cannot be served.")
            return known

    def _plan(self, offer: Offer) -> list[Plan]:
        checkpoint = checkpoint_of(offer, self._store)
        options = offer.recipe.options_for(read_model(Header(checkpoint, offer.recipe.options.context_length)))
        parked = self._store.splits(checkpoint.files) if self._store else ()
        plans = plan_replicas(
            self._room, options, lambda room, own: room.plan_beside_a_sleeper(checkpoint, own, parked)
        )
        return [replace(plan, parking=self._parking) for plan in plans]

    def _open(self, offer: Offer, plans: Sequence[Plan]) -> Service:
        plan = plans[0]
        checkpoint = Checkpoint.from_files(plan.files)
        tokenizer, sampling = load_tokenizer(checkpoint), recommended_sampling(checkpoint.metadata)
        chat = Chat(checkpoint, tokenizer, offer.recipe.template)
        engine = Engine(plans, self._hibernate_dir, offer.recipe.sleep_idle_seconds, offer.model, standby=self._standby)
        engine.log.info("%s", " ".join([f"Planned with {plan.context_length:,} tokens of context.", *plan.reasons]))
        take_ticket = partial(self._registry.ticket, offer.model, engine)
        return Service(offer.model, engine, tokenizer, chat, sampling, take_ticket)
