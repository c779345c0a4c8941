"""The format of `balanced_examples`, for the writer and the reader. See docs/reference/format.md."""
