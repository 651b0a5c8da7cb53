import asyncio
from collections.abc import Callable
from typing import Any, Generic, TypeVar, type_check_only

from fastpool.pool._crew import Crew

_T = TypeVar("_T")

@type_check_only
class _Outcome(Generic[_T]): ...

class LoopCall(Generic[_T]):
    future: asyncio.Future[_Outcome[_T]]
    def withdraw(self) -> None: ...

def start(
    crew: Crew, fn: Callable[..., _T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> LoopCall[_T]: ...
def unwrap(outcome: _Outcome[_T]) -> _T: ...
