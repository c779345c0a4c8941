"""The second job. It works on the record index alone, and moves no record. `stages.py` has the whole of it."""
