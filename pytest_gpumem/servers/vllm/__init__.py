"""vLLM's own engine, and its own estimate of what a request may need.

Importing this package imports neither torch nor vLLM; its functions do.
"""

from pytest_gpumem.servers.vllm.engine import start
from pytest_gpumem.servers.vllm.profile import estimate

__all__ = ["estimate", "start"]
