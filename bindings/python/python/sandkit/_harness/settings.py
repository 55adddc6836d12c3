"""The backend and the network that the operator of an eval has chosen."""

from __future__ import annotations

import ipaddress
import os
from dataclasses import dataclass

from .. import aio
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
        return Access(allow=tuple(rule.strip() for rule in text.split(",") if rule.strip()))

    def permits(self, rule: str) -> bool:
        """Whether a task may have `rule` in its own allow-list. Only the operator can open a private address."""
        if self.network in ("public", "direct"):
            return not _is_private(rule)
        return rule in self.allow


def _is_private(rule: str) -> bool:
    try:
        addresses = ipaddress.ip_network(rule, strict=False)
    except ValueError:
        return False
    return not addresses.is_global or addresses.is_multicast
