"""Finds features in serialised tf.Examples, in all records at once.

Parsing takes most of a reader's time, and protobuf libraries build every message. This only follows lengths,
one feature of every record in each step, and then copies out the values. It knows the one layout that
protobuf's own writers give, and leaves everything else to `decoding`. Each field is a tag, a length and a body:

    0A n (                                       the features, in any order
        0A n ( 0A n "age"                        one feature: its name,
               12 n ( 1A n ( 0A n 27 ) ) )       and an Int64List (1A), whose values are packed in one field
        ... )
    12 n ( ... )                                 in a SequenceExample, the feature lists
"""

from tfx_balance.records.wire.fields import IrregularError
from tfx_balance.records.wire.parser import Parser

__all__ = ["IrregularError", "Parser"]
