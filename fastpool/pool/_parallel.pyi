from collections.abc import Callable

from fastpool._native import Native
from fastpool.pool._crew import Crew

def parallel_for(
    crew: Crew, fn: Callable[[int, int], object] | Native, size: int, step: int
) -> None: ...
