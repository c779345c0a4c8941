"""Where the tasks of a run leave data for one another."""

import dataclasses
import pickle
import uuid
from collections.abc import Sequence
from typing import Any

from tfx_balance.storage import files


@dataclasses.dataclass(frozen=True)
class Scratch:
    """A folder that every worker reaches. A file appears whole or not at all, so a task may run twice."""

    folder: str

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
