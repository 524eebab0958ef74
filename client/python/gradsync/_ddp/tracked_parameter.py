"""A parameter with gradsync's gradient hook on it, shared by all the wrappers that hold it."""

import functools
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, ClassVar

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradsync._base.load import native
from gradsync._compat import torch_private as private


class TrackedParameter:
    """There is one for each parameter. The newest wrapper that holds the parameter *owns* it.

    native/borrowed_gradients.cc reads `parameter`, `used`, `owner`, `index` and `gradient_hook` by
    name.
    """

    on_gradient: Callable[[Callable[[], "TrackedParameter | None"], object], None]
    """Called with a weak reference to the instance, and its parameter. `backward_pass` sets it."""
    _by_id: ClassVar[MutableMapping[int, "TrackedParameter"]] = weakref.WeakValueDictionary()

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.used = False
        """A backward has given the parameter a gradient since its last step."""
        self.owner: Callable[[], Any] = lambda: None
        """A weak reference to the ParameterSet that averages this parameter's gradient."""
        self.index = 0
        """The parameter's index in its owner."""
        # The reference is weak so that, once the script drops its wrappers, this object is freed
        # and removes the hook.
        on_gradient = functools.partial(TrackedParameter.on_gradient, weakref.ref(self))
        self.gradient_hook = native.GradientHook(on_gradient)
        self._handle: RemovableHandle | None = None

    @classmethod
    def of(cls, parameter: Tensor) -> "TrackedParameter":
        return cls._by_id.get(id(parameter)) or cls._by_id.setdefault(id(parameter), cls(parameter))

    @classmethod
    def find(cls, parameter: Tensor) -> "TrackedParameter | None":
        """Returns None if no wrapper holds the parameter."""
        return cls._by_id.get(id(parameter))

    def install_hook(self) -> None:
        """Call this again after any change, because the parameter may have been (un)frozen."""
        self._remove_hook()
        if self.parameter.requires_grad:
            self._handle = private.hook_first(self.parameter, self.gradient_hook)

    def _remove_hook(self) -> None:
        if self._handle is not None:
            self._handle.remove()

    def __del__(self) -> None:
        self._remove_hook()
