"""The public class of futures."""

from fastpool.pool._core import Future

__all__ = ["Future"]
