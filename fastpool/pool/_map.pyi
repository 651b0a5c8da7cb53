from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from fastpool.pool._crew import Crew

_T = TypeVar("_T")

def start(
    crew: Crew,
    fn: Callable[..., _T],
    iterables: tuple[Iterable[Any], ...],
    timeout: float | None,
    buffersize: int | None,
    ordered: bool,
) -> Generator[_T]: ...
