"""The backend and the network that the operator of an eval has chosen."""

from __future__ import annotations

import os
from dataclasses import dataclass

from .. import _native, aio
from .._errors import refusal
from .._options import Network

_NETWORKS: dict[str, Network] = {"none": "none", "public": "public", "direct": "direct"}


async def open_backend(name: str | None = None) -> aio.Backend:
    """Opens the backend `name`, or else the one in `SANDKIT_BACKEND`, or else the best that works here."""
    return await aio.open(name or os.environ.get("SANDKIT_BACKEND", "").strip() or "auto")


@dataclass(frozen=True)
class Access:
    """What a sandbox may contact: a kind of network, or else the rules of an allow-list."""

    network: Network | None = None
    allow: tuple[str, ...] = ()

    @staticmethod
    def granted(text: str | None = None) -> Access:
        """What a task that asks for the internet gets: `text`, or else `SANDKIT_NETWORK`, or else `public`."""
        text = (text or os.environ.get("SANDKIT_NETWORK", "")).strip() or "public"
        if text.lower() in _NETWORKS:
            return Access(_NETWORKS[text.lower()])
        if text.isalpha():
            fix = f"use none, public or direct. For a host of that name, add a comma: `{text},`"
            raise refusal("invalid_input", f"`{text}` is no kind of network", fix)
        rules = tuple(rule.strip() for rule in text.split(",") if rule.strip())
        if kinds := [rule for rule in rules if rule.lower() in _NETWORKS]:
            message = f"`{kinds[0]}` is a kind of network, and cannot be one of the rules in `{text}`"
            raise refusal("invalid_input", message, "give the kind alone, or only hosts and addresses")
        return Access(allow=rules)

    @property
    def private_rules(self) -> list[str]:
        """The rules that open a private address, or one of this machine's."""
        return [rule for rule in self.allow if _native.names_private_address(rule)]

    def permits(self, rule: str) -> bool:
        """Whether a task may have `rule` in its own allow-list. Only the operator can open a private address."""
        if self.network in ("public", "direct"):
            return not _native.names_private_address(rule)
        return rule in self.allow
