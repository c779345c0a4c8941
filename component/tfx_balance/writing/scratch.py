"""The folder through which the launching process and the workers hand each other counts and results."""

import contextlib
import dataclasses
import io
import json
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError

_Record = TypeVar("_Record")


@dataclasses.dataclass(frozen=True)
class Scratch:
    """A file appears under its name whole or not at all, so tasks may be retried or run twice."""

    folder: str

    def clear(self) -> None:
        files.remove_tree(self.folder)
        files.gfile.makedirs(self.folder)

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def new_path(self) -> str:
        return self.path(f"attempt-{uuid.uuid4().hex}")

    def publish(self, path: str, data: bytes) -> None:
        """Writes a file anywhere in the artifact. Unfinished attempts stay in this folder."""
        attempt = self.new_path()
        with files.gfile.GFile(attempt, "wb") as file:
            file.write(data)
        files.gfile.rename(attempt, path, overwrite=True)

    def save(self, name: str, values: Mapping[str, Any]) -> None:
        """Stores arrays and JSON values. Nothing is pickled."""
        arrays = {key: value for key, value in values.items() if isinstance(value, np.ndarray)}
        rest = json.dumps({key: value for key, value in values.items() if key not in arrays})
        buffer = io.BytesIO()
        np.savez(buffer, json=np.frombuffer(rest.encode(), np.uint8), **arrays)  # type: ignore[arg-type, unused-ignore]
        self.publish(self.path(name), buffer.getvalue())

    def load(self, name: str) -> dict[str, Any]:
        arrays = dict(np.load(io.BytesIO(files.read(self.path(name))), allow_pickle=False))
        return {**json.loads(arrays.pop("json").tobytes()), **arrays}

    def save_fields(self, name: str, record: Any) -> None:
        self.save(name, {field.name: getattr(record, field.name) for field in dataclasses.fields(record)})

    def load_fields(self, name: str, kind: type[_Record]) -> _Record:
        return kind(**self.load(name))

    @contextlib.contextmanager
    def noting_refusals(self) -> Iterator[None]:
        """For workers: keeps the message of a refusal, which a runner would bury in its own error."""
        try:
            yield
        except BalanceError as error:
            self.save("refusal", {"message": str(error)})
            raise

    @contextlib.contextmanager
    def raising_refusals(self) -> Iterator[None]:
        """For the launching process: raises a worker's refusal in place of the runner's error."""
        try:
            yield
        except Exception:
            if files.gfile.exists(self.path("refusal")):
                raise BalanceError(self.load("refusal")["message"]) from None
            raise
