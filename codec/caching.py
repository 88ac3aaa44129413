"""Remembering results, within a limit in bytes."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import cachetools

Function = TypeVar("Function", bound=Callable[..., Any])

# A layout or header of 100,000 tensors fits twice over; a larger one is worked out each time.
CACHE_BYTES = 128 << 20  # room for one header of the largest size allowed
_ENTRY_BYTES = 1024  # so that tiny results are bounded in number too


def cached(size_bytes: Callable[[Any], int]) -> Callable[[Function], Function]:
    """Like `lru_cache`. `size_bytes` estimates, from a result, what it and its arguments hold."""

    def decorate(function: Function) -> Function:
        cache = cachetools.LRUCache[Any, Any](CACHE_BYTES, lambda v: size_bytes(v) + _ENTRY_BYTES)
        return cast(Function, cachetools.cached(cache, lock=threading.Lock())(function))

    return decorate


def per_object(function: Function) -> Function:
    """For a function of one object that never changes. The result must not refer to that."""
    cache = weakref.WeakKeyDictionary[Any, Any]()
    return cast(Function, cachetools.cached(cache, lambda only: only, threading.Lock())(function))
