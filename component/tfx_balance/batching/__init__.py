"""Which record goes into which batch. Plain Python and NumPy."""
