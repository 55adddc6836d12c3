"""Runs a trivial cell through `jupyter_client` for each line on stdin, and prints how many nanoseconds that took."""

import importlib
import sys
import time
from typing import Any

_manager, client = importlib.import_module("jupyter_client.manager").start_new_kernel()
for _line in sys.stdin:
    messages: list[Any] = []
    started = time.perf_counter_ns()
    client.execute_interactive("1 + 1", output_hook=messages.append, allow_stdin=False)
    elapsed = time.perf_counter_ns() - started
    assert any(message["msg_type"] == "execute_result" for message in messages)
    print(elapsed, flush=True)
