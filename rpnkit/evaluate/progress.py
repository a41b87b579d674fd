"""How a long job tells its caller where it is."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Protocol

from rpnkit.spec.record import Record

Status = Literal["done", "failed", "not run"]


class Step(Record):
    name: str
    status: Status
    detail: str = ""
    seconds: float | None = None


class Progress(Protocol):
    def track(self, items: Iterable[Any], description: str, total: int) -> Iterable[Any]: ...

    def working(self, description: str) -> AbstractContextManager[Callable[[str], None]]:
        """Around work whose length is not known. Yields a function that is told of each phase."""

    def say(self, text: str) -> None:
        """A result, as soon as it is known."""


class Silent:
    def track(self, items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
        return items

    def working(self, description: str) -> AbstractContextManager[Callable[[str], None]]:
        return nullcontext(lambda phase: None)

    def say(self, text: str) -> None:
        pass
