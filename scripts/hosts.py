"""Test hosts on one machine: each has a network namespace on a bridge, and a temporary folder of its own.

The bridge is made only where scripts/isolated.sh has given this process a network of its own, which has no
way out. Nothing has a name outside that network, so the kernel removes it all when the processes end.
"""

import contextlib
import dataclasses
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from scripts.processes import LOOPBACK, running, wait_until

_SUBNET = "10.77.0"
_HIDE_OTHERS_FILES = 'mount --bind "$0" "$1" && cd "$1" && shift && exec "$@"'


@dataclasses.dataclass(frozen=True)
class Host:
    """With the defaults, it is this machine. `entry` is the start of a command that runs a program on it."""

    folder: Path
    address: str = LOOPBACK
    entry: Sequence[object] = ()

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def running(
        self, name: str, command: Sequence[object], environment: Mapping[str, str] | None = None
    ) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
        """Runs a command in the host's folder, until the block ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return running([*self.entry, *command], self.log(name), environment)


def has_own_network() -> bool:
    return os.environ.get("TFX_BALANCE_TEST_NETWORK") == "own"


def _ip(*commands: str, entry: Sequence[str] = ()) -> None:
    subprocess.run([*entry, "ip", "-batch", "-"], input="\n".join(commands).encode(), check=True)


@contextlib.contextmanager
def network(folder: Path, names: Sequence[str]) -> Iterator[dict[str, Host]]:
    """This process is one more host, at the bridge's own address. Without a network, all share loopback."""
    if not has_own_network():
        yield {name: Host(folder / name) for name in names}
        return
    with contextlib.ExitStack() as stack:
        _ip("link add bridge0 type bridge", f"address add {_SUBNET}.1/24 dev bridge0")
        stack.callback(_ip, "link delete bridge0")
        _ip("link set bridge0 up")
        yield {
            name: stack.enter_context(_host(folder / name, number)) for number, name in enumerate(names, 2)
        }


@contextlib.contextmanager
def _host(folder: Path, number: int) -> Iterator[Host]:
    folder.mkdir(parents=True)
    with running(["unshare", "--net", "sleep", "infinity"], folder / "host.log") as holder:
        namespace = f"/proc/{holder.pid}/ns/net"
        wait_until(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"), "a network namespace")
        address, entry = f"{_SUBNET}.{number}", ["nsenter", f"--net={namespace}"]
        _ip(
            f"link add host{number} type veth peer name eth0 netns {holder.pid}",
            f"link set host{number} master bridge0 up",
        )
        _ip("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up", entry=entry)
        own_files = ["unshare", "--mount", "sh", "-c", _HIDE_OTHERS_FILES, folder, tempfile.gettempdir()]
        yield Host(folder, address, [*entry, *own_files])
