"""The user's handle on a connection, which is compiled with the engine that makes them."""

from fastpool.net._engine import Connection

__all__ = ["Connection"]
