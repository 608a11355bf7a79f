"""Threads that never hold up the process's exit, locks that are free in a forked child, and BLAS's threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_background(function: Callable[..., R], *arguments: object) -> Future[R]:
    """An executor's threads are joined at exit, so one stalled read would keep Ctrl-C waiting."""
    future: Future[R] = Future()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="emacli", daemon=True).start()
    return future


def map_ahead(function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Results in order, with up to `ahead` calls under way."""
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(in_background(function, item))
        if len(pending) >= ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def process_lock() -> threading.Lock:
    """For a module's own state. A fork waits for it, so that the child inherits no half-done work."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


_blas_lock, _blas_limit = process_lock(), ExitStack()
_blas_users = 0


@cache
def _thread_pools() -> Any:
    """Finding them takes longer than a small solve. NumPy's, which is the one that matters, is loaded by now."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS sums in another order with each thread count. The limit is the process's, so the last user lifts it."""
    global _blas_users
    with _blas_lock:
        if not _blas_users:
            _blas_limit.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
        _blas_users += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_users -= 1
            if not _blas_users:
                _blas_limit.close()
