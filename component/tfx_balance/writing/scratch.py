"""The folder in which a run keeps what lies between its jobs."""

import dataclasses
import pickle
import uuid
from typing import Any

import numpy as np

from tfx_balance.arrays import Array
from tfx_balance.artifact import files


@dataclasses.dataclass(frozen=True)
class Scratch:
    """A file appears under its name whole or not at all, so a task may be retried or run twice."""

    folder: str

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    @property
    def staging(self) -> str:
        return self.path("attempts")

    def add(self, data: Any) -> str:
        """Writes bytes under a name that no other attempt has, and returns the path."""
        path = f"{self.staging}/{uuid.uuid4().hex}"
        files.write(path, data)
        return path

    def save_entries(self, name: str, entries: Array) -> None:
        files.publish(self.path(name), entries.tobytes(), self.staging)

    def load_entries(self, name: str, dtype: np.dtype) -> Array:
        return np.frombuffer(files.read(self.path(name)), dtype)

    def save(self, name: str, value: Any) -> None:
        """Pickles, as Beam does with what it stages. Only this run reads it, and nothing in an artifact is pickled."""
        files.publish(self.path(name), pickle.dumps(value), self.staging)

    def load(self, name: str) -> Any:
        return pickle.loads(files.read(self.path(name)))
