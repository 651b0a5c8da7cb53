from collections.abc import Callable
from typing import ParamSpec, TypeVar

from fastpool.pool._crew import Crew
from fastpool.pool._future import Future

_P = ParamSpec("_P")
_T = TypeVar("_T")

class Submitter:
    _crew: Crew
    def submit(
        self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Future[_T]: ...
    def submit_first(
        self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Future[_T]: ...
    def spawn(self, fn: Callable[_P, object], /, *args: _P.args, **kwargs: _P.kwargs) -> None: ...
