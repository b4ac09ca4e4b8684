"""`htserve models`."""

from argparse import Namespace
from typing import Any

from htserve.cli.client import Client
from htserve.cli.status import size

ABILITIES = {"image": "reads images", "embeddings": "embeds", "rerank": "reranks"}  # by modality


def models(flags: Namespace) -> None:
    cards = Client(flags.url, flags.api_key).call("GET", "/v1/models?fit=true", "object")["data"]
    names = [", ".join([card["id"], *card.get("aliases", [])]) for card in cards]
    for name, card in zip(names, cards, strict=True):
        print(f"{name:{max(map(len, names))}}  {card.get('status', {}).get('value', ''):7}  {_fit(card)}".rstrip())
    if not cards:
        print("The library has no model yet.")


def _fit(card: dict[str, Any]) -> str:
    if fault := card.get("status", {}).get("fault"):
        return str(fault)
    if "fit" not in card:  # another kind of server
        return ""
    places = {"on the cards": card["fit"]["card_bytes"], "in RAM": card["fit"]["ram_bytes"]}
    held = [f"{size(n_bytes)} {place}" for place, n_bytes in places.items() if n_bytes]
    return ", ".join([f"{card['max_model_len']:,} tokens of context", *held, *_abilities(card)])


def _abilities(card: dict[str, Any]) -> list[str]:
    modalities = [name for names in card["architecture"].values() for name in names]
    drafts = [] if card["drafter"] == "none" else [f"drafts with {card['drafter']}"]
    return [ABILITIES[name] for name in modalities if name in ABILITIES] + drafts
