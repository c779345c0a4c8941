"""Objects that Google's store keeps with `Content-Encoding: gzip`, as `gcloud storage cp -Z` makes them.

The store sends one whole, whatever range is asked for, and without the length that obstore needs. So it is
unpacked into a temporary file, which serves the ranges.
"""

import functools
import gzip
import mmap
import shutil
import tempfile
import urllib.parse
import zlib
from typing import Any

import requests
import urllib3

from tfx_balance.storage import buckets


def content(path: str) -> memoryview:
    """What was uploaded. A name that ends in .gz stays compressed, because its readers expect that."""
    try:
        return _download(path, _send("HEAD", path).headers["x-goog-generation"])
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise ConnectionError(str(error)) from error
    except (OSError, EOFError, zlib.error) as error:
        raise OSError(f"{path} has Content-Encoding: gzip, and unpacking it failed: {error}") from error


def _send(method: str, path: str, **options: Any) -> requests.Response:
    settings = buckets.settings(path)
    url = f"{settings['base_url']}/{path.split('/')[2]}/{urllib.parse.quote(buckets.key_of(path))}"
    token = {} if settings.get("skip_signature") else {"Authorization": f"Bearer {settings['bearer_token']}"}
    answer = requests.request(
        method, url, headers={"Accept-Encoding": "gzip", **token}, timeout=30, **options
    )
    answer.raise_for_status()
    return answer


@functools.lru_cache(16)
def _download(path: str, generation: str) -> memoryview:
    with _send("GET", path, params={"generation": generation}, stream=True) as answer:
        answer.raw.enforce_content_length = True
        unpack = answer.headers.get("Content-Encoding") == "gzip" and not path.lower().endswith(".gz")
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(gzip.GzipFile(fileobj=answer.raw) if unpack else answer.raw, file)
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b"")
