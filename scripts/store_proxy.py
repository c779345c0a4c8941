"""An HTTP proxy in front of a test's object store, which counts requests and bytes, and makes faults.

Run as a program, it serves. `Proxy` is the handle through which a test sets its faults and reads its counts.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import http.client
import json
import re
from collections.abc import Sequence
from typing import Any

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding: *chunked", re.IGNORECASE)
_EXPECT = re.compile(rb"\r\nexpect: *100-continue", re.IGNORECASE)


@dataclasses.dataclass
class Faults:
    delay: float = 0.0
    """Seconds added to every request."""
    fail_every: int = 0
    """Every such request gets `status`, and never reaches the store."""
    status: int = 503
    code: str = "SlowDown"
    """The error code in the body of such an answer."""
    cut_every: int = 0
    """Every such request reaches the store, and its connection is cut half way through the answer."""
    only: str = ""
    """A regular expression. Only requests whose `line` has it fail or are cut."""
    spare: int = 0
    """This many such requests pass before the first fault."""
    hold: str = ""
    """A regular expression. The first request whose `line` has it waits until `Proxy.release` or `reset`."""
    regions: dict[str, str] = dataclasses.field(default_factory=dict)
    """The region of some S3 buckets. A request that is signed for another gets a redirect with no Location."""


@dataclasses.dataclass
class Request:
    line: str
    """Which of the proxy's ports it came to, the method and the target, as in "0 GET /bucket/file"."""
    sent: int
    fetched: int = 0
    fault: bool = False
    held: bool = False


@dataclasses.dataclass(frozen=True)
class Proxy:
    """It has several ports where a test must tell its clients apart."""

    address: str
    ports: Sequence[int]

    def url(self, client: int = 0) -> str:
        return f"http://{self.address}:{self.ports[client]}"

    def reset(self, **faults: Any) -> None:
        """Sets the fields of `Faults`, and forgets the requests so far."""
        self._call("PUT", "/_faults", json.dumps(faults))

    def release(self) -> None:
        self._call("PUT", "/_release")

    def requests(self) -> list[Request]:
        """The requests since the last reset, in the order in which they arrived."""
        return [Request(*each) for each in json.loads(self._call("GET", "/_requests"))]

    def fetched(self) -> int:
        return sum(request.fetched for request in self.requests())

    def _call(self, method: str, target: str, body: str | None = None) -> bytes:
        with contextlib.closing(
            http.client.HTTPConnection(self.address, self.ports[0], timeout=60)
        ) as connection:
            connection.request(method, target, body)
            return connection.getresponse().read()


def _answer(status: int, body: bytes = b"") -> bytes:
    return b'HTTP/1.1 %d Proxy\r\nETag: "proxy"\r\nContent-Length: %d\r\n\r\n%s' % (status, len(body), body)


def _error(line: str, status: int, code: str) -> bytes:
    return _answer(
        status, b"" if line.startswith("HEAD ") else f"<Error><Code>{code}</Code></Error>".encode()
    )


def _with_header(answer: bytes, header: str) -> bytes:
    return answer.replace(b"\r\n", f"\r\n{header}\r\n".encode(), 1)


def _as_google_sends_gzip(line: str, head: bytes, body: bytes) -> tuple[bytes, bytes]:
    """Unlike fake-gcs-server, it gives a compressed object no length, and no ETag either if it unpacks it."""
    if b"\r\nContent-Encoding: gzip" not in head:
        head = re.sub(rb"(?i)\r\netag:[^\r]*", b"", head)
    head = _with_header(_LENGTH.sub(b"", head), "Transfer-Encoding: chunked")
    chunk = b"%x\r\n%s\r\n" % (len(body), body) if body else b""
    return head, b"" if line.startswith("HEAD ") else chunk + b"0\r\n\r\n"


async def _body(head: bytes, reader: asyncio.StreamReader) -> bytes:
    """The body as it was sent, with the sizes of its chunks if it has any."""
    if length := _LENGTH.search(head):
        return await reader.readexactly(int(length[1]))
    chunks: list[bytes] = []
    while _CHUNKED.search(head) and chunks[-2:-1] != [b"0\r\n"]:
        chunks.append(await reader.readline())
        chunks.append(await reader.readexactly(int(chunks[-1], 16) + 2))
    return b"".join(chunks)


class _Server:
    def __init__(self, ports: list[int], store_port: int, fake_gcs: bool) -> None:
        self._ports, self._store_port, self._fake_gcs = ports, store_port, fake_gcs
        self._faults = Faults()
        self._requests: list[Request] = []
        self._exposed = 0
        self._released = asyncio.Event()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            from_store, to_store = await asyncio.open_connection("127.0.0.1", self._store_port, limit=1 << 22)
            with contextlib.closing(to_store):
                while await self._exchange(reader, writer, from_store, to_store):
                    await writer.drain()

    async def _exchange(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        from_store: asyncio.StreamReader,
        to_store: asyncio.StreamWriter,
    ) -> bool:
        """Serves one request, and says whether the connection stays open."""
        head, expects = _EXPECT.subn(b"", await reader.readuntil(b"\r\n\r\n"))
        if expects:
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await _body(head, reader)
        line = head.partition(b" HTTP/")[0].decode()
        if line.partition(" ")[2].startswith("/_"):
            writer.write(_answer(200, self._control(line, body)))
            return True

        request = Request(f"{self._ports.index(writer.get_extra_info('sockname')[1])} {line}", len(body))
        self._requests.append(request)
        faults = self._faults
        fail = cut = False
        if re.search(faults.only, request.line):
            self._exposed += 1
            fail, cut = (
                bool(n) and self._exposed > 0 and self._exposed % n == 0
                for n in (faults.fail_every, faults.cut_every)
            )
        request.fault = fail or cut
        if faults.hold and re.search(faults.hold, request.line):
            faults.hold, request.held = "", True
            await self._released.wait()
        await asyncio.sleep(faults.delay)
        if fail:
            writer.write(_error(line, faults.status, faults.code))
            return True
        region = faults.regions.get(re.split(r"[/?]", line)[1])
        if region and f"/{region}/s3/aws4_request".encode() not in head:
            writer.write(
                _with_header(_error(line, 301, "PermanentRedirect"), f"x-amz-bucket-region: {region}")
            )
            return True

        # fake-gcs-server takes an upload in Google's XML protocol only at a signed URL, and gives no ETag.
        upload = self._fake_gcs and line.startswith("PUT ")
        to_store.write(head.replace(b" HTTP/", b"?X-Goog-Algorithm=none HTTP/", 1) if upload else head)
        to_store.write(body)
        head = await from_store.readuntil(b"\r\n\r\n")
        body = b"" if line.startswith("HEAD ") else await _body(head, from_store)
        if upload:
            head, body = _answer(int(head.split()[1])), b""
        if region:
            head = _with_header(head, f"x-amz-bucket-region: {region}")
        if b"\r\nX-Goog-Stored-Content-Encoding: gzip" in head:
            head, body = _as_google_sends_gzip(line, head, body)
        if cut:
            head, body = (head, body[: len(body) // 2]) if body else (b"", b"")
        request.fetched = len(body)
        writer.write(head + body)
        return not cut

    def _control(self, line: str, body: bytes) -> bytes:
        if line.startswith("PUT "):
            self._released.set()
            self._released = asyncio.Event()
        if line == "PUT /_faults":
            self._faults, self._requests = Faults(**json.loads(body)), []
            self._exposed = -self._faults.spare
        return json.dumps([list(vars(request).values()) for request in self._requests]).encode()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("store_port", type=int, help="The store listens on 127.0.0.1.")
    parser.add_argument("ports", type=int, nargs="+")
    parser.add_argument("--fake-gcs", action="store_true")
    arguments = parser.parse_args()
    serve = _Server(arguments.ports, arguments.store_port, arguments.fake_gcs).serve
    for port in arguments.ports:
        await asyncio.start_server(serve, arguments.address, port, limit=1 << 22, backlog=1024)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
