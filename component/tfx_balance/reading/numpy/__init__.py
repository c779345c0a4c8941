"""The end of the reader that gives NumPy arrays."""
