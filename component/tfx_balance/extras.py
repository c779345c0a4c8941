"""The optional parts of the installation, and the error for one that is missing."""

import importlib.util

from tfx_balance.errors import BalanceError

# The top-level modules that show each extra of pyproject.toml to be installed.
MODULES = {
    "stores": ("obstore", "botocore", "certifi", "requests"),
    "tfx": ("tensorflow", "tfx", "apache_beam", "tensorflow_data_validation", "tfx_bsl"),
    "dask": ("dask", "distributed"),
}


class MissingExtraError(BalanceError, ImportError):
    """Something needs an extra that is not installed."""


def missing(extra: str, only: str | None = None) -> list[str]:
    """The modules of an extra that are not installed. Nothing is imported."""
    return [name for name in ([only] if only else MODULES[extra]) if importlib.util.find_spec(name) is None]


def require(extra: str, what: str, only: str | None = None) -> None:
    """Raises unless the extra is installed.

    Args:
        extra: "tfx", "stores" or "dask".
        what: The subject of the message, such as "ClassBalancer" or `arg("beam_args")`.
        only: The one module that `what` needs, such as "tensorflow", for those who installed it without the rest.
    """
    if absent := missing(extra, only):
        raise MissingExtraError(
            f"{what} needs the extra {extra!r}, since {absent[0]} is not installed. "
            f"Install it with: pip install 'tfx-balance[{extra}]'"
        )
