"""The output folder of a run: a run leaves all its outputs in it, or nothing."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Sequence

from tfx_balance import engine
from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError, arg

OUTPUTS = engine.Outputs._fields

_WORK_PREFIX = ".tfx-balance-"

# While this file is in the work folder, the outputs that it lists are unfinished.
_UNFINISHED = "unfinished"


def work_folder(output: str) -> str:
    return f"{output}/{_WORK_PREFIX}work"


@contextlib.contextmanager
def writing(output: str, names: Sequence[str] = OUTPUTS) -> Iterator[list[str]]:
    """Yields where to write each of the named files or folders. What a killed run left is cleared first.

    On a disk they are written in the work folder, and moved out at the end. An object store cannot move a folder.
    """
    work, local = work_folder(output), files.is_local(output)
    with _locked(output) if local else contextlib.nullcontext():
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
            files.remove_tree(work)
        finally:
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


@contextlib.contextmanager
def _locked(output: str) -> Iterator[None]:
    """The lock ends with the process, so whoever holds it knows that a work folder is a dead run's.

    The folders that had to be made are removed again if they stay empty.
    """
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
            raise BalanceError(
                f"Another run is writing to {output}. Wait for it, or set {arg('output')} to another folder."
            ) from None
        except OSError:
            # Some network file systems cannot lock a folder.
            pass
        yield
    finally:
        _remove_empty(made[:-1])
        os.close(descriptor)


def _remove_empty(folders: list[str]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            os.rmdir(folder)
