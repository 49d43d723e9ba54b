"""Context managers that change an attribute of a shared object and then restore it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an instance attribute. On exit, restore it, or delete it if the instance had none."""
    attributes = vars(owner)
    saved = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(saved)


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Route calls of `module` to `wrapper(previous_forward, *args, **kwargs)`."""
    return override_attribute(module, "forward", partial(wrapper, module.forward))
