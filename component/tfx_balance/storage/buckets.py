"""Requests to a bucket: where it is, who asks, and when to try again. obstore sends them, outside Python's lock.

Amazon's and Google's own libraries find the credentials, so that whatever works for their tools works here. They are
asked again before each request, because credentials expire.
"""

import math
import os
import random
import re
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import certifi
import obstore.exceptions
import obstore.store

from tfx_balance.errors import BalanceError

Account: TypeAlias = Callable[[], dict[str, Any]]

_GCS_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
# The token is never sent. Without one, obstore reads Google's credentials file, and knows only some kinds.
_GCS_ANONYMOUS = {"skip_signature": True, "bearer_token": "none"}

_Result = TypeVar("_Result")

RETRIES = 15
RETRY_SECONDS = 180
# obstore shows no progress, so only time tells a stalled upload from a slow one. Each attempt gets, for every
# 32 MiB, the first of these limits that is longer than the time spent so far.
UPLOAD_SECONDS = (30, 150, 900)

_BACKOFF = {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=15), "base": 3}
# obstore's errors tell their cause only in their text. S3 answers 400 to an idle upload and to a busy KMS key.
_TRANSIENT = re.compile(
    r"HTTP error|status code: (5\d\d|408|429)|<Code>(RequestTimeout|(KMS\.)?ThrottlingException)</Code>"
)

_accounts: dict[str, Account] = {}
_clients: dict[tuple[str, float], tuple[dict[str, Any], Any]] = {}
_lock = threading.Lock()
_process = os.getpid()


def _address(variable: str, scheme: str) -> str | None:
    address = os.environ.get(variable, "").rstrip("/")
    return (address if "://" in address else f"{scheme}://{address}") if address else None


def certificates(scheme: str) -> bytes:
    """Authorities to trust beside the system's, of which a small image has none: S3's private one, or certifi's."""
    private = os.environ.get("S3_CA_FILE") or os.environ.get("AWS_CA_BUNDLE")
    try:
        return Path(private if private and scheme == "s3" else certifi.where()).read_bytes()
    except FileNotFoundError as error:
        raise OSError(f"The certificate file {error.filename} does not exist.") from None


def s3(bucket: str) -> Account:
    import botocore.config
    import botocore.exceptions
    import botocore.session

    session = botocore.session.Session()
    credentials = session.get_credentials()
    config = botocore.config.Config(
        signature_version=None if credentials else botocore.UNSIGNED,
        retries={"total_max_attempts": 1},
        connect_timeout=5,
        read_timeout=30,
    )

    def client(region: str) -> Any:
        endpoint = _address("S3_ENDPOINT", "https")
        authority = os.environ.get("S3_CA_FILE")
        return session.create_client("s3", region, verify=authority, endpoint_url=endpoint, config=config)

    # obstore follows no redirect to another region, so the bucket is asked. Even a refusal names its region.
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    try:
        answer = client(region).head_bucket(Bucket=bucket)["ResponseMetadata"]
    except botocore.exceptions.ClientError as error:
        answer = error.response["ResponseMetadata"]
        if answer["HTTPStatusCode"] in (429, 500, 502, 503, 504):
            raise ConnectionError(str(error)) from error
    except (botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError) as error:
        raise ConnectionError(str(error)) from error
    region = answer["HTTPHeaders"].get("x-amz-bucket-region") or region
    place = {"region": region, "endpoint": client(region).meta.endpoint_url}

    def settings() -> dict[str, Any]:
        if credentials is None:
            return {**place, "skip_signature": True}
        now = credentials.get_frozen_credentials()
        token = {"session_token": now.token} if now.token else {}
        return {**place, "access_key_id": now.access_key, "secret_access_key": now.secret_key, **token}

    return settings


def gcs(bucket: str) -> Account:
    # Google's own libraries, too, send no credentials to an emulator.
    if emulator := _address("STORAGE_EMULATOR_HOST", "http"):
        return lambda: {"base_url": emulator, **_GCS_ANONYMOUS}

    import google.auth
    import google.auth.transport.requests

    place = {"base_url": _address("GOOGLE_BASE_URL", "https") or "https://storage.googleapis.com"}
    try:
        credentials, _ = google.auth.default(scopes=[_GCS_SCOPE])
    except google.auth.exceptions.DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return lambda: {**place, **_GCS_ANONYMOUS}

    def settings() -> dict[str, Any]:
        if not credentials.valid:
            credentials.refresh(google.auth.transport.requests.Request())
        return {**place, "bearer_token": credentials.token}

    return settings


def forget() -> None:
    """Makes the next request look for its address and credentials again."""
    _accounts.clear()
    _clients.clear()


def refuse_if_forked(path: str) -> None:
    """obstore's threads do not survive a fork, so a request would wait for ever."""
    if os.getpid() != _process:
        raise BalanceError(
            f"{path} cannot be reached from a process that was forked after its parent used an object store. "
            "Start it with multiprocessing's 'spawn', as in DataLoader(multiprocessing_context='spawn')."
        )


def key_of(path: str) -> str:
    """The name within the bucket. As on a disk, a repeated or a final slash means nothing."""
    return "/".join(filter(None, path.split("/")[3:]))


def request(path: str, ask: Callable[[Any, str], _Result], upload_bytes: int | None = None) -> _Result:
    """Calls `ask` with the bucket's client and the path's key, again after a failure that may pass.

    `ask` may raise ConnectionError to be called again. A failure that lasts becomes one of Python's own errors.
    """
    refuse_if_forked(path)
    if not path.split("/")[2]:
        raise BalanceError(f"{path} names no bucket. Write it as {path[:2]}://BUCKET/FOLDER.")
    limits = (
        [] if upload_bytes is None else [s * (math.ceil(upload_bytes / 2**25) or 1) for s in UPLOAD_SECONDS]
    )
    start, spent, failures = time.monotonic(), 0.0, 0
    while True:
        try:
            return ask(_client(path, next((limit for limit in limits if limit > spent), 0)), key_of(path))
        except FileNotFoundError:
            raise FileNotFoundError(f"{path} does not exist.") from None
        except (obstore.exceptions.BaseError, ValueError, ConnectionError) as error:
            cause = str(error).partition("\n\nDebug source:")[0]
            transient = isinstance(error, ConnectionError) or _TRANSIENT.search(cause)
        failures += 1 + sum(map(int, re.findall(r", after (\d+) retries", cause)))
        spent = time.monotonic() - start
        if not transient or failures > RETRIES or spent >= max(limits, default=RETRY_SECONDS):
            break
        time.sleep(random.uniform(0.5, 1) * min(0.05 * 2**failures, 15))
    forget()
    if re.search(r"status code: 40[13]", cause):
        raise PermissionError(f"Access to {path} was refused. Check the credentials. {cause}")
    raise OSError(f"The object store failed on {path}. {cause}")


def settings(path: str) -> dict[str, Any]:
    """obstore's settings for the path's bucket, with credentials that are valid now."""
    scheme, name = path[:2], path.split("/")[2]
    try:
        with _lock:
            account = _accounts.get(scheme + name) or (s3 if scheme == "s3" else gcs)(name)
            _accounts[scheme + name] = account
            return account()
    except ConnectionError:
        raise
    except Exception as error:
        forget()
        raise OSError(f"Finding the address and credentials for {path} failed: {error}") from error


def _client(path: str, upload_seconds: float) -> Any:
    """A client that reads, lists and removes if `upload_seconds` is 0, and otherwise one that uploads."""
    scheme, name, config = path[:2], path.split("/")[2], settings(path)
    with _lock:
        made_with, client = _clients.get((scheme + name, upload_seconds), (None, None))
        if made_with != config:
            options: dict[str, Any] = {"timeout": "15min", "read_timeout": "30s"}
            # obstore's own retries resume a download or a listing where it failed, so they come first.
            retries = {
                "max_retries": RETRIES,
                "backoff": _BACKOFF,
                "retry_timeout": timedelta(0, RETRY_SECONDS),
            }
            if upload_seconds:
                options, retries = {"timeout": timedelta(seconds=upload_seconds)}, {"max_retries": 0}
            options.update(allow_http=True, root_certificate=certificates(scheme))
            kind: Any = obstore.store.S3Store if scheme == "s3" else obstore.store.GCSStore
            client = kind(name, config=config, client_options=options, retry_config=retries)
            _clients[scheme + name, upload_seconds] = config, client
        return client
