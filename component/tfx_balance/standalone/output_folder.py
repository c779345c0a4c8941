"""The output folder of `balance`: a run leaves all four outputs in it, or nothing."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from tfx_balance import engine
from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError, arg

OUTPUTS = engine.Outputs._fields

_WORK_PREFIX = ".tfx-balance-"

# While this file is in the work folder, whichever outputs lie beside that folder are unfinished.
_UNFINISHED = "unfinished"


def work_folder(output: str) -> str:
    return f"{output}/{_WORK_PREFIX}work"


@contextlib.contextmanager
def writing(output: str) -> Iterator[list[str]]:
    """Yields where to write each of `OUTPUTS`. What a killed run left is cleared first.

    On a disk they are written in the work folder, and moved out at the end. An object store cannot move a folder.
    """
    work, local = work_folder(output), files.is_local(output)
    with _locked(output) if local else contextlib.nullcontext():
        _clear(output)
        _check_free(output)
        try:
            files.make_folder(work)
            if not local:
                files.write(f"{work}/{_UNFINISHED}", b"1")
            yield [f"{work if local else output}/{name}" for name in OUTPUTS]
            if local:
                _check_free(output)
                files.write(f"{work}/{_UNFINISHED}", b"1")
                for name in OUTPUTS:
                    os.rename(f"{work}/{name}", f"{output}/{name}")
            files.remove_tree(work)
        finally:
            _clear(output)


def _clear(output: str) -> None:
    if files.exists(f"{work_folder(output)}/{_UNFINISHED}"):
        for name in OUTPUTS:
            files.remove_tree(f"{output}/{name}")
    with contextlib.suppress(FileNotFoundError):
        for entry in files.entries(output):
            if entry.is_folder and entry.name.startswith(_WORK_PREFIX):
                files.remove_tree(f"{output}/{entry.name}")


def _check_free(output: str) -> None:
    for path in (f"{output}/{name}" for name in OUTPUTS):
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
