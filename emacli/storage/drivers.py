"""The fsspec driver for each kind of URL, and what its failures mean."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec

from emacli.base.errors import EmacliError, RequestError
from emacli.storage.sources import CONNECTIONS

EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http", "hf": "hf"}
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError", "RefreshError"}
# By the names of the exceptions of requests, httpx, aiohttp and botocore.
_CAUSES = {
    "Proxy": "the proxy cannot be reached",
    "SSL": "the TLS connection failed",
    "Timeout": "the server does not answer",
    "Connect": "the connection failed",
}

logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # it would print a traceback for what it raises anyway


def driver_for(scheme: str, shown: str) -> Any:
    """It keeps no listing that could go stale."""
    try:
        with asking(shown, passing=ImportError):
            if scheme == "hf":
                from emacli.storage.hub import Hub

                return Hub()
            if EXTRAS[scheme] == "http":
                from emacli.storage.web import Web

                return Web()
            settings = {}
            if scheme == "s3":  # botocore would keep only ten requests in flight
                configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
                settings["config_kwargs"] = {"max_pool_connections": CONNECTIONS} | configured
            return fsspec.filesystem(scheme, use_listings_cache=False, **settings)
    except ImportError:
        raise EmacliError(
            f"{shown}: its driver is missing or too old. Install emacli's '{EXTRAS[scheme]}' extra"
        ) from None


@contextmanager
def asking(shown: str, passing: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Around calls of a driver. Drivers quote the full URL in errors, so only the kind and status are passed on.

    What is absent or forbidden raises what it would on a disk.
    """
    try:
        yield
    except passing:
        raise
    except RequestError as problem:  # from our own drivers, whose messages hold no URL
        raise RequestError(f"{shown}: {problem}") from None
    except Exception as error:
        raise _explained(error, shown) from None


def _explained(error: Exception, shown: str) -> Exception:
    kind, (status, code) = type(error).__name__, _status(error)
    detail = f" ({' '.join(filter(None, [f'HTTP {status}', code]))})" if status else ""
    if status == 404 or isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, f"no such file or folder{detail}", shown)
    if status in (401, 403) or isinstance(error, PermissionError):
        return PermissionError(errno.EACCES, f"access is refused{detail}. Check the URL and your credentials", shown)
    if kind in _NO_CREDENTIALS:
        return RequestError(f"{shown}: no usable credentials. Give them in the driver's own environment variables")
    cause = next((cause for word, cause in _CAUSES.items() if word in kind), "the request failed")
    remedy = "Try again later" if status == 429 or status >= 500 else "Check the URL, the endpoint and any proxy"
    return RequestError(f"{shown}: {cause}{detail or f' ({kind})'}. {remedy}")


def _status(error: Exception) -> tuple[int, str]:
    """The HTTP status or 0, and S3's own name for the fault. Each driver keeps them elsewhere."""
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    if isinstance(response, dict):
        code = str(response.get("Error", {}).get("Code", ""))
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), code if code.isalpha() else ""
    if str(error).startswith("Forbidden"):
        return 403, ""
    status = getattr(response, "status_code", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else 0, ""
