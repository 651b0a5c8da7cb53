"""Built-in native handlers: ``echo`` replies with each message, and ``discard`` with nothing."""

from fastpool.net._engine import discard, echo

__all__ = ["discard", "echo"]
