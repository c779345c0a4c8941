"""Tables: CSV, JSON Lines and Parquet files, and frames in memory. Each row becomes a tf.Example."""

# Before 14.0.1, Arrow unpickles a type that a file names, and so runs the file's code (CVE-2023-47248).
import pyarrow_hotfix  # noqa: F401
