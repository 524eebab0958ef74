"""`gradsync.Resumable`. Without `--recover` it loads nothing else of gradsync's, nor PyTorch."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from gradsync._base import launch_environment
from gradsync._base.settings import is_disabled

if TYPE_CHECKING:
    from gradsync._recover.loops import Loops

_Item = TypeVar("_Item")


class Resumable:
    """The state of a training loop, which `gradsync run --recover DIR` saves and restores.

    It takes tensors, dicts, lists, random generators, and objects with `state_dict` and
    `load_state_dict`, and restores them in place. Every rank must make it. Without `--recover`, it
    does nothing.
    """

    __module__ = "gradsync"

    def __init__(self, **state: Any) -> None:
        launch = launch_environment.current()
        self._is_active = bool(launch and launch.recovery_socket) and not is_disabled()
        self._loops: Loops | None = None
        if self._is_active:
            import torch  # noqa: F401  (Importing it installs gradsync, which must come first.)

            from gradsync._recover import member
            from gradsync._recover.state.registry import Registry

            self._registry = Registry(state)
            if member.can_join():
                self._begin()

    def _begin(self) -> "Loops":
        from gradsync._recover import run
        from gradsync._recover.loops import Loops

        if self._loops is None:
            self._run = run.Run()
            self._run.register(self._registry)
            self._loops = Loops(self._run)
        if run.latest() is not self._run:
            raise self._run.member.link.refuse(
                "only the newest Resumable can run a loop. Give all of a loop's state to one."
            )
        return self._loops

    def loop(self, iterable: Iterable[_Item]) -> Iterable[_Item]:
        """Gives the items of `iterable`. In a resumed job, it begins at the first unfinished one.

        Loops may nest. Snapshots are taken between items, so every rank must run the loops in which
        an optimizer steps, and for as many items.
        """
        return _Loop(self, iterable) if self._is_active else iterable


class _Loop(Generic[_Item]):
    """Has the length and the attributes of its iterable, so that a script may use either."""

    def __init__(self, owner: Resumable, iterable: Iterable[_Item]) -> None:
        self._owner, self._iterable = owner, iterable
        self._items: Iterator[_Item] | None = None

    def __iter__(self) -> Iterator[_Item]:
        return self._items or self._owner._begin().iterate(self._iterable)

    def __next__(self) -> _Item:
        self._items = iter(self)
        return next(self._items)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._iterable)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterable, name)
