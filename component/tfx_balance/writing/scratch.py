"""Where the workers and the launching process of a run leave data for one another."""

import contextlib
import dataclasses
import pickle
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from tfx_balance.artifact import layout
from tfx_balance.storage import files


@dataclasses.dataclass(frozen=True)
class Scratch:
    """A folder that every worker reaches. A file appears whole or not at all, so a task may run twice.

    Attributes:
        on_disk: A folder on this machine's disk, for the cut alone.
    """

    folder: str
    on_disk: str | None = None

    @classmethod
    @contextlib.contextmanager
    def beside(cls, root: str, workers_are_local: bool = True) -> Iterator["Scratch"]:
        """In the artifact, or in the temporary folder if the artifact is remote and all workers are local."""
        with contextlib.ExitStack() as stack:
            stack.callback(files.remove_tree, layout.scratch_folder(root))
            # A name of its own keeps out whatever a worker of an earlier attempt may still write.
            shared = local = f"{layout.scratch_folder(root)}/{uuid.uuid4().hex}"
            if not files.is_local(root):
                local = stack.enter_context(tempfile.TemporaryDirectory(prefix="tfx-balance-"))
            yield cls(local if workers_are_local else shared, f"{local}/cut")

    @property
    def rows_folder(self) -> str | None:
        """Where the rows of text files and of frames wait, unless they stay in memory."""
        return self.path("rows") if self.folder else None

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def write(self, name: str, data: Any) -> None:
        files.publish(self.path(name), data, self.path("attempts"))

    def add(self, data: Any) -> str:
        """Writes bytes under a name that no other attempt has, and returns the name."""
        name = f"attempts/{uuid.uuid4().hex}"
        files.write(self.path(name), data)
        return name

    def read(self, name: str) -> bytes:
        return files.read(self.path(name))

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """The bytes of each (name, offset, size)."""
        return files.read_ranges([(self.path(name), offset, size) for name, offset, size in ranges])

    def save(self, name: str, value: Any) -> None:
        """Pickles, as Beam does with what it stages. Only this run reads it, and nothing in an artifact is pickled."""
        self.write(name, pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    def load(self, name: str) -> Any:
        return pickle.loads(self.read(name))

    def results(self, step: str, folder: str, tasks: int) -> Iterator[Any]:
        """What the tasks of a step saved in a folder, under their numbers."""
        found = 0
        with contextlib.suppress(FileNotFoundError):
            for result in files.in_threads(self.load, (f"{folder}/{task}" for task in range(tasks))):
                found += 1
                yield result
        expect(step, found, tasks, "results")


def expect(step: str, found: int, planned: int, what: str) -> None:
    if found != planned:
        raise RuntimeError(
            f"In {step}, {found:,} {what} arrived where there should be {planned:,}. "
            "The runner lost data. Run the component again."
        )


@dataclasses.dataclass(frozen=True)
class MemoryScratch(Scratch):
    """For a run in threads that must write no file. What is loaded is what was saved, so no task may change it."""

    folder: str = ""
    _data: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def write(self, name: str, data: Any) -> None:
        self._data[name] = bytes(data)

    def add(self, data: Any) -> str:
        self.write(name := uuid.uuid4().hex, data)
        return name

    def read(self, name: str) -> bytes:
        return self._data[name]

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        return [self._data[name][offset : offset + size] for name, offset, size in ranges]

    def save(self, name: str, value: Any) -> None:
        self._data[name] = value

    def load(self, name: str) -> Any:
        return self._data[name]
