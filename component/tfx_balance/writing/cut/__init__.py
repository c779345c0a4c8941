"""The cut: one plain program over the record index, in the launching process. Begin with `steps.py`."""
