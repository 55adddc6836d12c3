"""An environment for Harbor: `harbor run --env sandkit.harbor:SandkitEnvironment`."""

from ._environment import SandkitEnvironment, SandkitOptions

__all__ = ["SandkitEnvironment", "SandkitOptions"]
