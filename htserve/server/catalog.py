"""The names that a library answers to, and what each one stands for."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from htserve.checkpoint.shelves import find_models
from htserve.planning import Options
from htserve.server.defaults import Defaults
from htserve.specs import ModelSpec

OLLAMA_TAG = ":latest"  # its clients add it to a name that has none
CONTEXT_FLAGS = frozenset({"context_length", "max_total_tokens", "yarn_factor", "yarn_original_context"})


@dataclass(frozen=True)
class Recipe:
    """How one model is served."""

    options: Options = field(default_factory=Options)
    defaults: Defaults = field(default_factory=Defaults)
    template: str | None = None
    sleep_idle_seconds: float | None = None
    file: Path | None = None  # None if it is the folder's model of that name
    aliases: tuple[str, ...] = ()
    presets: Mapping[str, Defaults] = field(default_factory=dict)
    own_flags: frozenset[str] = frozenset()  # the others were given for the whole library

    def options_for(self, model: ModelSpec) -> Options:
        """The whole library's context is meant for the models that chat, and is only a limit for those."""
        options, shared = self.options, CONTEXT_FLAGS - self.own_flags
        if model.pooling:
            return replace(options, **dict.fromkeys(shared))
        if "context_length" in shared and options.context_length and not options.yarn_factor:
            return replace(options, context_length=min(options.context_length, model.context_length))
        return options


class Offer(NamedTuple):
    """A model, or a preset of one."""

    name: str
    model: str
    file: Path
    recipe: Recipe

    @property
    def defaults(self) -> Defaults:
        return self.recipe.presets.get(self.name, self.recipe.defaults)

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.recipe.aliases if self.name == self.model else ()


@dataclass(frozen=True)
class Catalog:
    folder: Path | None = None
    usual: Recipe = field(default_factory=Recipe)  # for the folder's models that have none of their own
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    default: str | None = None  # the name for a request that gives none

    def offers(self) -> list[Offer]:
        """Walks the folder. The default comes first. A file that a recipe has renamed has that name alone."""
        named = {name: recipe.file for name, recipe in self.recipes.items() if recipe.file}
        found = find_models(self.folder) if self.folder else {}
        files = named | {name: file for name, file in found.items() if name not in named and file not in named.values()}
        offers = [offer for model, file in files.items() for offer in self._offers_of(model, file)]
        default = pick(offers, self.default) if self.default else None
        return sorted(offers, key=lambda offer: offer is not default)

    def _offers_of(self, model: str, file: Path) -> Iterator[Offer]:
        recipe = self.recipes.get(model, self.usual)
        return (Offer(name, model, file, recipe) for name in (model, *recipe.presets))


def pick(offers: Iterable[Offer], name: str) -> Offer | None:
    """A name is only ever compared, and never used as a path. Its exact spelling comes first."""
    names = [(own, offer) for offer in offers for own in (offer.name, *offer.aliases)]
    exact = [offer for own, offer in names if own == name]
    loose = [offer for own, offer in names if _plain(own) == _plain(name)]
    return next(iter(exact or loose), None)


def _plain(name: str) -> str:
    return name.casefold().removesuffix(OLLAMA_TAG).removesuffix(".gguf")
