"""The differences between the completions APIs of vLLM and SGLang, and the model cards that they list."""

from dataclasses import dataclass
from typing import Any

from lmppl.errors import InputError, ModelError, suggest_name
from lmppl.models.remote.client import HttpClient


@dataclass(frozen=True)
class ModelCard:
    """An entry of `GET /v1/models`."""

    id: str
    owner: Any  # the name of the server software, unless a gateway has replaced it
    base_id: str | None  # for an adapter
    max_model_len: int | None  # for an adapter, that of its base


@dataclass(frozen=True)
class Dialect:
    owner: str  # in its model cards
    max_tokens: int  # the minimum that it accepts
    logprobs: int  # the minimum at which it returns the log-probabilities of the prompt
    reserved_tokens: int  # `max_model_len` minus the length of the longest prompt
    prefixes_adapters: bool  # whether an adapter is requested as `base:adapter`

    def format_model_name(self, card: ModelCard) -> str:
        return f"{card.base_id}:{card.id}" if card.base_id and self.prefixes_adapters else card.id

    def get_max_context_length(self, card: ModelCard) -> int | None:
        """Return the longest window. Its prompt has one more token, the last target."""
        length = (card.max_model_len or 0) - self.reserved_tokens - 1
        return length if length > 0 else None


VLLM = Dialect("vllm", max_tokens=0, logprobs=0, reserved_tokens=1, prefixes_adapters=False)
# SGLang's scheduler rejects a prompt of `context_len - 6` tokens or more. Given an adapter's bare name, SGLang
# scores the base model without an error.
SGLANG = Dialect("sglang", max_tokens=1, logprobs=1, reserved_tokens=7, prefixes_adapters=True)
DIALECTS = (VLLM, SGLANG)


def get_candidate_dialects(card: ModelCard) -> list[Dialect]:
    """Return the dialect of the card's owner, or all dialects if the owner is unknown."""
    return [dialect for dialect in DIALECTS if dialect.owner == card.owner] or list(DIALECTS)


def fetch_model_card(client: HttpClient, requested_name: str) -> ModelCard:
    """Return the card named `requested_name`, or the server's only card if that is empty."""
    listing = client.request_json("models", retry_count=2)
    try:
        cards = {card.id: card for card in _parse_cards(listing["data"])}
    except (LookupError, TypeError, AttributeError):
        cards = {}
    if not cards:
        raise ModelError(f"{client.url} lists no models. Pass the API base URL, which usually ends in /v1.")
    if not requested_name and len(cards) == 1:
        return next(iter(cards.values()))
    aliases = {SGLANG.format_model_name(card): card for card in cards.values()}
    if card := (aliases | cards).get(requested_name):
        return card
    hint = suggest_name(requested_name, cards) or f" It has {', '.join(list(cards)[:10])}."
    raise InputError(f"Name one of the models of {client.url} after a #. {client.quote_text(hint)}")


def _parse_cards(entries: list[dict[str, Any]]) -> list[ModelCard]:
    bases = {entry["id"]: entry for entry in entries if not entry.get("parent")}
    cards = []
    for entry in entries:
        base = None
        if entry.get("parent"):
            # vLLM's `parent` can be any name that was passed with the adapter. It serves one base model.
            base = bases.get(entry["parent"]) or next(iter(bases.values()), {"id": entry["parent"]})
        length = entry.get("max_model_len") or (base or {}).get("max_model_len")
        base_id = str(base["id"]) if base else None
        cards.append(
            ModelCard(
                str(entry["id"]), entry.get("owned_by"), base_id, length if isinstance(length, int) else None
            )
        )
    return cards
