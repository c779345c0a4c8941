"""How a file is known to be as it was written, and the error for one that is not."""

import dataclasses

import google_crc32c

from tfx_balance.arrays import Array
from tfx_balance.errors import ArtifactError
from tfx_balance.storage import files

_COPIED_BYTES = 1 << 20


class DamageError(ArtifactError):
    """One file is missing, or differs from what the manifest says of it."""

    def __init__(self, path: str, fault: str) -> None:
        super().__init__(path, fault)
        self.sentence = f"{path} {fault}."

    def __str__(self) -> str:
        return (
            f"The artifact is damaged: {self.sentence} Copy the whole artifact again, or rerun ClassBalancer."
        )


def read_file(path: str) -> bytes:
    """A file that the artifact must have."""
    try:
        return files.read(path)
    except FileNotFoundError:
        raise DamageError(path, "is missing") from None


def check_size(path: str, found: int | None, size: int) -> None:
    if found != size:
        raise DamageError(path, "is missing" if found is None else f"has {found:,} bytes, not {size:,}")


@dataclasses.dataclass(frozen=True)
class StoredFile:
    """A file's length and checksum. Format 1 has no checksum of whole files."""

    size: int
    crc32c: int | None

    @classmethod
    def of(cls, data: bytes | Array) -> "StoredFile":
        # The library takes only bytes, and small copies need no fresh memory.
        checksum = google_crc32c.Checksum()
        for start in range(0, len(data), _COPIED_BYTES):
            checksum.update(bytes(data[start : start + _COPIED_BYTES]))
        return cls(len(data), int.from_bytes(checksum.digest(), "big"))

    @classmethod
    def write(cls, path: str, data: bytes) -> "StoredFile":
        files.write(path, data)
        return cls.of(data)

    def read(self, path: str) -> bytes:
        if self.of(data := read_file(path)) != self:
            raise DamageError(path, "fails its checksum")
        return data
