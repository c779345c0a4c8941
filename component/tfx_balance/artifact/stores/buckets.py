"""One bucket's connections. obstore makes the requests, outside the interpreter's lock, and retries them."""

import os
import re
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import obstore.exceptions
import obstore.store

from tfx_balance.artifact.stores import accounts
from tfx_balance.errors import BalanceError

_Result = TypeVar("_Result")

RETRIES = 15
_BACKOFF = {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=15), "base": 3}
# An upload hears nothing from the server until it has sent everything, so it gets no `read_timeout`.
_READING = {"timeout": "15min", "read_timeout": "30s"}
_UPLOADING = {"timeout": "15min"}
# obstore resumes a file that is cut off half way, but not a listing or the answer to a removal.
_CUT_ANSWER = re.compile(r"list response body|\?delete .*body error")


class _Bucket:
    def __init__(self, scheme: str, name: str) -> None:
        self._scheme, self._name = scheme, name
        self._account = (accounts.s3 if scheme == "s3" else accounts.gcs)(name)
        self._settings: dict[str, Any] = {}
        self._clients: dict[bool, Any] = {}

    def client(self, uploading: bool) -> Any:
        if (settings := self._account()) != self._settings:
            self._settings, self._clients = settings, {}
        if uploading not in self._clients:
            options: dict[str, Any] = {"allow_http": True, **(_UPLOADING if uploading else _READING)}
            options["root_certificate"] = accounts.certificates(self._scheme)
            kind: Any = obstore.store.S3Store if self._scheme == "s3" else obstore.store.GCSStore
            retries = {"max_retries": RETRIES, "backoff": _BACKOFF, "retry_timeout": timedelta(minutes=3)}
            self._clients[uploading] = kind(
                self._name, config=settings, client_options=options, retry_config=retries
            )
        return self._clients[uploading]


_buckets: dict[tuple[str, str], _Bucket] = {}
_lock = threading.Lock()
_process = os.getpid()


def forget() -> None:
    """Makes the next request look for its address and credentials again."""
    _buckets.clear()


def refuse_if_forked(path: str) -> None:
    """obstore's threads do not survive a fork, so a request would wait for ever."""
    if os.getpid() != _process:
        raise BalanceError(
            f"{path} cannot be reached from a process that was forked after its parent used an object store. "
            "Start it with multiprocessing's 'spawn', as in DataLoader(multiprocessing_context='spawn')."
        )


def request(path: str, ask: Callable[[Any, str], _Result], uploading: bool = False) -> _Result:
    """Calls `ask` with the bucket's client and the path's key, and turns failures into Python's own errors."""
    refuse_if_forked(path)
    client = _client(path, uploading)
    attempts = 0
    while True:
        try:
            return ask(client, key_of(path))
        except FileNotFoundError:
            raise FileNotFoundError(f"{path} does not exist.") from None
        except obstore.exceptions.PreconditionError:
            raise OSError(f"{path} was replaced while it was being read.") from None
        except (obstore.exceptions.BaseError, ValueError) as error:
            cause = str(error).partition("\n\nDebug source:")[0]
        if not _CUT_ANSWER.search(cause) or (attempts := attempts + 1) > min(RETRIES, 8):
            break
        time.sleep(0.05 * 2**attempts)
    forget()
    if re.search(r"status code: 40[13]", cause):
        raise PermissionError(f"Access to {path} was refused. Check the credentials. {cause}")
    raise OSError(f"The object store failed on {path}. {cause}")


def key_of(path: str) -> str:
    """The name within the bucket. As on a disk, a repeated or a final slash means nothing."""
    return "/".join(filter(None, path.split("/")[3:]))


def _client(path: str, uploading: bool) -> Any:
    scheme, name = path[:2], path.split("/")[2]
    if not name:
        raise BalanceError(f"{path} names no bucket. Write it as {scheme}://BUCKET/FOLDER.")
    try:
        with _lock:
            bucket = _buckets.get((scheme, name)) or _Bucket(scheme, name)
            _buckets[scheme, name] = bucket
            return bucket.client(uploading)
    except Exception as error:
        forget()
        raise OSError(f"Finding the address and credentials for {path} failed: {error}") from error
