"""The error for an artifact whose files are not as they were written."""

from tfx_balance.errors import ArtifactError


class DamageError(ArtifactError):
    """One file is missing, or differs from what the manifest says of it."""

    def __init__(self, path: str, fault: str) -> None:
        super().__init__(path, fault)
        self.sentence = f"{path} {fault}."

    def __str__(self) -> str:
        return (
            f"The artifact is damaged: {self.sentence} Copy the whole artifact again, or rerun ClassBalancer."
        )


def check_size(path: str, found: int | None, size: int) -> None:
    if found != size:
        raise DamageError(path, "is missing" if found is None else f"has {found:,} bytes, not {size:,}")
