"""vLLM's own engine and server, and its own estimate of what a request may need.

Importing this package imports neither torch nor vLLM; its functions do.
"""

from pytest_gpumem.servers.vllm.engine import start
from pytest_gpumem.servers.vllm.profile import estimate
from pytest_gpumem.servers.vllm.server import serve

__all__ = ["estimate", "serve", "start"]
