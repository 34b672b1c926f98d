"""Real inference servers, started with no weights and no network."""

from pytest_gpumem.servers.http import Server, ServerError

__all__ = ["Server", "ServerError"]
