"""The first job. It reads the input, counts the classes, and writes an index of the records."""
