"""The `tfx-balance` command."""
