"""Jobs, and what runs them: threads, or Beam."""

from tfx_balance.writing.runners.job import Runner
from tfx_balance.writing.runners.local import LocalRunner

__all__ = ["LocalRunner", "Runner"]
