"""A sandbox provider for Inspect, which finds it by its entry point: `Task(sandbox="sandkit")`.

`SANDKIT_BACKEND` chooses the backend, and `SANDKIT_NETWORK` what a service with a network may contact.
"""

from ._provider import SandkitSandboxEnvironment

__all__ = ["SandkitSandboxEnvironment"]
