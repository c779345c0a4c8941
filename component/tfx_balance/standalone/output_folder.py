"""The output folder of a run: a run leaves all its outputs in it, or nothing."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence

from tfx_balance import engine
from tfx_balance.errors import BalanceError, arg
from tfx_balance.standalone.folder_locks import locked
from tfx_balance.storage import files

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
    with locked(output) as is_held:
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
