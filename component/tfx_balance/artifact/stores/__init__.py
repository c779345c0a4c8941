"""The kinds of place where files lie. The rest of the package reaches them through `artifact.files`."""
