"""Data that is kept as one folder for each class."""
