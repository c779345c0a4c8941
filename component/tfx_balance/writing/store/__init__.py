"""The third job. It reads the input again, and writes the pools and the splits."""
