"""SGLang's own server, and the room that it leaves for requests.

Importing this package imports neither torch nor SGLang.
"""

from pytest_gpumem.servers.sglang.server import estimate, start

__all__ = ["estimate", "start"]
