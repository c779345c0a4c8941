"""A `derive_fn` that has an import path."""


def every_fifth(rows):
    return {"label": rows["id"] % 5 == 0}
