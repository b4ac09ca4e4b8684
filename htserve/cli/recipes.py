"""From flags, and the config file's tables of them, to how each model is served."""

from argparse import Namespace
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from htserve.checkpoint import resolve
from htserve.cli.config import Flags, ModelTable
from htserve.errors import UserError
from htserve.planning import Options
from htserve.server.catalog import Catalog, Recipe, pick
from htserve.server.defaults import Defaults

Kind = TypeVar("Kind", bound=Struct)


def recipe_of(flags: Flags, **particulars: Any) -> Recipe:
    template = _template(flags["chat_template"]) if flags["chat_template"] else None
    options = _from_flags(Options, flags)
    options.check()
    if drafter := options.speculative_draft_model_path:
        options = replace(options, speculative_draft_model_path=str(resolve(drafter).absolute()))
    return Recipe(options, _from_flags(Defaults, flags), template, flags["sleep_idle_seconds"], **particulars)


def catalog_of(flags: Namespace) -> Catalog:
    """Refuses names that lead nowhere, and downloads the models that the config file names on the hub."""
    if flags.models_dir and not flags.models_dir.is_dir():
        raise UserError(f"There is no folder {flags.models_dir}. Give --models-dir the one that holds the models.")
    usual, recipes = recipe_of(vars(flags)), {}
    for name, table in flags.tables.items():
        try:
            recipes[name] = _recipe_of_table(vars(flags), table)
        except UserError as error:
            raise UserError(f"{flags.config}, model {name}: {error}") from None
    catalog = Catalog(flags.models_dir, usual, recipes, flags.default_model)
    offers = catalog.offers()
    names = ", ".join(offer.name for offer in offers) or "none"
    if lost := recipes.keys() - {offer.model for offer in offers}:
        raise UserError(f"{flags.config}: {min(lost)} needs a `model`, or the name of one in models-dir: {names}.")
    if catalog.default and not pick(offers, catalog.default):
        raise UserError(f"--default-model is {catalog.default!r}, but the models are: {names}.")
    return catalog


def _recipe_of_table(shared: Flags, table: ModelTable) -> Recipe:
    flags = _over(shared, table.flags)
    presets = {name: _from_flags(Defaults, _over(flags, own)) for name, own in table.presets.items()}
    file = resolve(flags["model"]).absolute() if flags["model"] else None
    return recipe_of(flags, file=file, aliases=table.aliases, presets=presets, own_flags=frozenset(table.flags))


def _over(general: Flags, particular: Flags) -> Flags:
    """A template's variables add to the general ones."""
    kwargs = (general["chat_template_kwargs"] or {}) | particular.get("chat_template_kwargs", {})
    return general | particular | {"chat_template_kwargs": kwargs}


def _from_flags(kind: type[Kind], flags: Flags) -> Kind:
    return kind(**{name: flags[name] for name in kind.__struct_fields__ if flags[name] is not None})


def _template(path: Path) -> str:
    from htserve.text.template_file import read_template

    return read_template(path)
