"""Turns a kernel's messages into the host's, within a cell's output cap."""

from __future__ import annotations

import collections
import json
import re
from typing import Any

from sandkit_client import Client
from sandkit_kernel import Message

COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
MAX_ERROR_CHARACTERS = 16_384
MAX_FORMATS = 64
MAX_RESULTS = 1000


def utf8(text: str) -> bytes:
    return text.encode(errors="replace")


def error_text(value: object) -> str:
    text = COLOUR_CODES.sub("", str(value))
    half = MAX_ERROR_CHARACTERS // 2
    return text if len(text) <= MAX_ERROR_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


def as_text(mime_type: str, content: object) -> str:
    if isinstance(content, str) and not mime_type.endswith("json"):
        return content
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))


class CellOutput:
    """Printed text has half of the cap for its start and half for its end. Results have a whole cap of their own."""

    def __init__(self, client: Client, cap: int) -> None:
        self.client = client
        self.head_room = cap - cap // 2
        self.tail_room = cap // 2
        self.tail: collections.deque[tuple[str, bytes]] = collections.deque()
        self.dropped_bytes = 0
        self.result_room = cap
        self.result_count = 0
        self.error: dict[str, str] | None = None

    def add(self, message: Message) -> None:
        kind, content = message
        if kind == "stream":
            self.add_text("stderr" if content.get("name") == "stderr" else "stdout", utf8(content.get("text", "")))
        elif kind in ("execute_result", "display_data", "update_display_data"):
            self.add_result(content.get("data") or {}, is_main=kind == "execute_result")
        elif kind == "execute_input":
            self.client.send({"type": "started", "count": content.get("execution_count")})
        elif kind == "error":
            self.error = {
                "name": error_text(content.get("ename", "")),
                "value": error_text(content.get("evalue", "")),
                "traceback": error_text("\n".join(content.get("traceback") or [])),
            }

    def add_text(self, stream: str, data: bytes) -> None:
        head, rest = data[: self.head_room], data[self.head_room :]
        self.head_room -= len(head)
        if rest and head:
            # The cut must not split a character.
            head = utf8(head.decode(errors="ignore"))
            rest = data[len(head) :]
        self.send_text(stream, head)
        if rest:
            self.tail.append((stream, rest))
            self.tail_room -= len(rest)
        while self.tail_room < 0:
            oldest_stream, oldest = self.tail.popleft()
            kept = utf8(oldest[-self.tail_room :].decode(errors="ignore"))
            self.tail_room += len(oldest) - len(kept)
            self.dropped_bytes += len(oldest) - len(kept)
            if kept:
                self.tail.appendleft((oldest_stream, kept))

    def send_text(self, stream: str, data: bytes) -> None:
        if data:
            self.client.send({"type": stream, "text": data.decode()})

    def add_result(self, data: dict[str, Any], *, is_main: bool) -> None:
        """Keeps the formats that fit, smallest first, and names the others."""
        self.result_count += not is_main
        if self.result_count > MAX_RESULTS and not is_main:
            return
        texts = [(name[:255], as_text(name, content)) for name, content in list(data.items())[:MAX_FORMATS]]
        formats = {}
        left_out = []
        for name, text in sorted(texts, key=lambda one: len(one[1])):
            size = len(utf8(text))
            if size <= self.result_room:
                self.result_room -= size
                formats[name] = text
            else:
                left_out.append(name)
        self.client.send({"type": "result", "is_main": is_main, "formats": formats, "left_out": left_out})

    def finish(self) -> None:
        """Sends what was held back."""
        dropped_results = max(0, self.result_count - MAX_RESULTS)
        if self.dropped_bytes or dropped_results:
            self.client.send({"type": "dropped", "bytes": self.dropped_bytes, "results": dropped_results})
        for stream, data in self.tail:
            self.send_text(stream, data)
        if self.error:
            self.client.send({"type": "error", **self.error})
