"""The output folder of a run. A run keeps any other out of it, and leaves all its outputs there or nothing."""

import contextlib
import fcntl
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence

from tfx_balance import engine
from tfx_balance.errors import BalanceError, arg
from tfx_balance.storage import files

OUTPUTS = engine.Outputs._fields

_WORK_PREFIX = ".tfx-balance-"

# While this file is in the work folder, the outputs that it lists are unfinished.
_UNFINISHED = "unfinished"

# Google's store takes at most one write a second to an object.
RENEWAL_SECONDS = 2.0
LEASE_SECONDS = 20.0

_LEASE_PREFIX = ".tfx-balance.lease-"


def work_folder(output: str) -> str:
    return f"{output}/{_WORK_PREFIX}work"


@contextlib.contextmanager
def writing(output: str, names: Sequence[str] = OUTPUTS) -> Iterator[list[str]]:
    """Yields where to write each of the named files or folders. What a killed run left is cleared first.

    On a disk they are written in the work folder, and moved out at the end. An object store cannot move a folder.
    """
    work, local = work_folder(output), files.is_local(output)
    with _locked(output) as is_held:
        _clear(output)
        _check_free(output, names)
        try:
            files.make_folder(work)
            if not local:
                files.write(f"{work}/{_UNFINISHED}", json.dumps(list(names)).encode())
            yield [f"{work if local else output}/{name}" for name in names]
            if local:
                _check_free(output, names)
                files.write(f"{work}/{_UNFINISHED}", json.dumps(list(names)).encode())
                for name in names:
                    os.rename(f"{work}/{name}", f"{output}/{name}")
            if is_held():
                files.remove_tree(work)
        finally:
            if not is_held():
                raise BalanceError(
                    f"This run stalled, and another took it for dead and began to write to {output}. The two may have "
                    f"spoilt each other's files. Remove that folder, or set {arg('output')} to another, and run again."
                )
            _clear(output)


def _clear(output: str) -> None:
    with contextlib.suppress(FileNotFoundError, TypeError, ValueError):
        unfinished = json.loads(files.read(f"{work_folder(output)}/{_UNFINISHED}"))
        # Going by the listing, no name can point outside the folder.
        for entry in files.entries(output):
            if entry.name in unfinished:
                files.remove_tree(f"{output}/{entry.name}")
    with contextlib.suppress(FileNotFoundError):
        for entry in files.entries(output):
            if entry.is_folder and entry.name.startswith(_WORK_PREFIX):
                files.remove_tree(f"{output}/{entry.name}")


def _check_free(output: str, names: Sequence[str]) -> None:
    for path in (f"{output}/{name}" for name in names):
        if os.path.lexists(path) if files.is_local(path) else files.exists(path):
            raise BalanceError(
                f"{path} already exists. Set {arg('output')} to another folder, or move that one away."
            )


def _locked(output: str) -> contextlib.AbstractContextManager[Callable[[], bool]]:
    """The lock ends with the process, so whoever holds it knows that any work in the folder is a dead run's.

    It gives a function that says whether it is still held, since a run that stalls can be taken for dead.
    """
    return _file_lock(output) if files.is_local(output) else _lease(output)


def _in_use(output: str) -> BalanceError:
    return BalanceError(
        f"Another run is writing to {output}. Wait for it, or set {arg('output')} to another folder."
    )


@contextlib.contextmanager
def _file_lock(output: str) -> Iterator[Callable[[], bool]]:
    """The folders that had to be made are removed again if they stay empty."""
    if os.path.isfile(output):
        raise BalanceError(f"{output} is a file. Set {arg('output')} to a folder.")
    made = [output]
    while not os.path.exists(made[-1]):
        made.append(os.path.dirname(made[-1]) or ".")
    try:
        os.makedirs(output, exist_ok=True)
        descriptor = os.open(output, os.O_RDONLY)
    except OSError as error:
        _remove_empty(made[:-1])
        raise BalanceError(
            f"The folder {output} cannot be made or opened ({error.strerror}). "
            f"Set {arg('output')} to a folder that you can write to."
        ) from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            made.clear()
            raise _in_use(output) from None
        except OSError:
            # Some network file systems cannot lock a folder.
            pass
        yield lambda: True
    finally:
        _remove_empty(made[:-1])
        os.close(descriptor)


def _remove_empty(folders: list[str]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            os.rmdir(folder)


@contextlib.contextmanager
def _lease(output: str) -> Iterator[Callable[[], bool]]:
    """An object store has no locks, so a run keeps changing an object of its own.

    It writes that before it looks for others, so of two runs that start together, at least one sees the other.
    """
    own, ended = f"{output}/{_LEASE_PREFIX}{uuid.uuid4().hex}", threading.Event()

    def renew() -> None:
        files.write(f"{own}/token", uuid.uuid4().bytes)

    def keep_renewing() -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with contextlib.suppress(OSError):
                renew()

    # Unlike the token, this does not come back once another run has removed the lease.
    files.write(f"{own}/held", b"held")
    renew()
    renewer = threading.Thread(target=keep_renewing, name="tfx-balance-lease", daemon=True)
    renewer.start()
    try:
        leases = (
            f"{output}/{each.name}" for each in files.entries(output) if each.name.startswith(_LEASE_PREFIX)
        )
        _outwait([lease for lease in leases if lease != own], output)
        yield lambda: files.size(f"{own}/held") is not None
    finally:
        ended.set()
        renewer.join()
        # A lease that stays behind only makes the next run wait.
        with contextlib.suppress(OSError):
            files.remove_tree(own)


def _outwait(leases: list[str], output: str) -> None:
    """Refuses if one of the leases is renewed, and otherwise removes them. No two clocks have to agree for that."""
    first, deadline = _tokens(leases), time.monotonic() + LEASE_SECONDS
    while first and time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 2)
        if not _tokens(leases).items() <= first.items():
            raise _in_use(output)
    for lease in leases:
        files.remove_tree(lease)


def _tokens(leases: list[str]) -> dict[str, bytes]:
    tokens = {}
    for lease in leases:
        with contextlib.suppress(FileNotFoundError):
            tokens[lease] = files.read(f"{lease}/token")
    return tokens
