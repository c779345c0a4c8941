"""The output folder of a run. A run keeps any other out of it, and leaves all its outputs there or nothing."""

import contextlib
import errno
import json
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import filelock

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
_RENEWALS_AT_ONCE = 16

_LEASE_PREFIX = ".tfx-balance.lease-"
_LOCK = ".tfx-balance.lock"


def work_folder(output: str) -> str:
    return f"{output}/{_WORK_PREFIX}work"


def _finished_folder(output: str) -> str:
    """Where the work folder waits, for a moment, to take the place of a new output folder."""
    parent, name = os.path.split(output)
    return os.path.join(parent, f"{_WORK_PREFIX}finished-{name}")


@contextlib.contextmanager
def writing(output: str, names: Sequence[str] = OUTPUTS) -> Iterator[list[str]]:
    """Yields where to write each of the named files or folders. What a killed run left is cleared first.

    On a disk they are written in the work folder. If `output` is new, the work folder then becomes it, so that all
    appear in one step. Otherwise they are moved out of it. An object store cannot move a folder.
    """
    work, finished, local = work_folder(output), _finished_folder(output), files.is_local(output)
    in_one_step = local and not os.path.lexists(output)
    with _locked(output) as is_held:
        _clear(output)
        if local:
            shutil.rmtree(finished, ignore_errors=True)
        _check_free(output, names)
        try:
            files.make_folder(work)
            if not local:
                _mark_unfinished(output, names)
            yield [f"{work if local else output}/{name}" for name in names]
            in_one_step = in_one_step and _renamed(work, finished)
            if local and not in_one_step:
                _move_in(work, output, names)
            if is_held():
                files.remove_tree(work)
        finally:
            if not is_held():
                raise BalanceError(
                    f"This run stalled, and another took it for dead and began to write to {output}. The two may have "
                    f"spoilt each other's files. Remove that folder, or set {arg('output')} to another, and run again."
                )
            _clear(output)
    # The lock's file and the empty folder are gone now, unless someone has put something else there.
    if in_one_step:
        with contextlib.ExitStack() as stack:
            stack.callback(files.remove_tree, finished)
            if not _renamed(finished, output):
                stack.enter_context(_locked(output))
                stack.callback(_clear, output)
                _move_in(finished, output, names)


def _renamed(folder: str, to: str) -> bool:
    try:
        os.rename(folder, to)
    except OSError:
        return False
    return True


def _mark_unfinished(output: str, names: Sequence[str]) -> None:
    files.write(f"{work_folder(output)}/{_UNFINISHED}", json.dumps(list(names)).encode())


def _move_in(source: str, output: str, names: Sequence[str]) -> None:
    """No system moves several files in one step. The first, such as train.parquet, goes last and vouches for all."""
    _check_free(output, names)
    _mark_unfinished(output, names)
    for name in reversed(names):
        os.rename(f"{source}/{name}", f"{output}/{name}")
    os.remove(f"{work_folder(output)}/{_UNFINISHED}")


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
    # A drive that does not exist is its own parent.
    while not os.path.exists(made[-1]) and made[-1] not in made[:-1]:
        made.append(os.path.dirname(made[-1]) or ".")
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_empty, made[:-1])
        try:
            os.makedirs(output, exist_ok=True)
            stack.enter_context(_lock_file(f"{output}/{_LOCK}"))
        except filelock.Timeout:
            raise _in_use(output) from None
        except OSError as error:
            raise BalanceError(
                f"The folder {output} cannot be made or opened ({error.strerror}). "
                f"Set {arg('output')} to a folder that you can write to."
            ) from None
        yield lambda: True


@contextlib.contextmanager
def _lock_file(path: str) -> Iterator[None]:
    # A soft lock would outlive a run that is killed.
    lock = filelock.FileLock(path, timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        # Some network file systems have no locks.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP):
            raise
    try:
        yield
    finally:
        # Once it is released, the file may be another run's. Windows refuses this, and there filelock removes it.
        with contextlib.suppress(OSError):
            os.remove(path)
        lock.release()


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
        # An upload that hangs is given longer than a lease lasts, so no renewal waits for the one before it.
        uploads = ThreadPoolExecutor(_RENEWALS_AT_ONCE)
        while not ended.wait(RENEWAL_SECONDS):
            uploads.submit(renew)
        uploads.shutdown(cancel_futures=True)

    renew()
    renewer = threading.Thread(target=keep_renewing, name="tfx-balance-lease", daemon=True)
    renewer.start()
    try:
        # Unlike the token, this does not come back once another run has removed the lease.
        files.write(f"{own}/held", b"held")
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
    first, looked = _tokens(leases), time.monotonic()
    deadline = looked + LEASE_SECONDS
    # A slow answer is an old one, so the last look begins after the deadline.
    while first and (left := deadline - looked) > 0:
        time.sleep(min(left, RENEWAL_SECONDS / 2))
        looked = time.monotonic()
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
