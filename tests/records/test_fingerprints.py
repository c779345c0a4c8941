"""Fingerprints are stored in artifacts, so their values are pinned."""

import numpy as np
import pyarrow as pa

from tests.support.records import record
from tests.support.wire import random_records
from tfx_balance.records import decoding, fingerprints
from tfx_balance.records.columns import Decoded
from tfx_balance.records.example_message import SequenceExample


def decoded(records):
    return decoding.decode_values(pa.array(records, pa.large_binary()), "test")


def fingerprint(*records):
    high, low = fingerprints.terms_of(decoded(records), "label", False, ()).rest
    return list(zip(high.tolist(), low.tolist(), strict=True))


def test_what_counts_as_the_same_content():
    same = [record(a=1, b=0.0), record(b=-0.0, a=1.0), record(a=1, b=0, c=[]), record(a=7) + record(a=1, b=0)]
    assert len({fingerprint(each)[0] for each in same}) == 1
    different = [
        *(
            record(a=a, b=b)
            for a, b in [(1, 2), (2, 1), ([1, 2], None), ([2, 1], None), ([1, 2, 0], None), (1, None)]
        ),
        *(
            record(a=a)
            for a in ["1", "", ["", ""], ["ab", "c"], ["a", "bc"], 0, 0.5, 2**60, 2**60 + 1, -(2**63)]
        ),
    ]
    assert len({fingerprint(each)[0] for each in different}) == len(different)


def test_a_fingerprint_owes_nothing_to_its_neighbours_and_never_changes():
    own = record(n=[3, -1], x=0.25, text="é")
    (alone,) = fingerprint(own)
    assert fingerprint(record(other=1), own, record(n=1, text=["long" * 99] * 2))[1] == alone
    assert alone == (4125171224369063425, 16687671708718278438)


def sequence():
    message = SequenceExample.FromString(record(label=["b", "a", "b"]))
    for step in ([1, 2**40 + 5], [], [-3]):
        message.feature_lists.feature_list["steps"].feature.add().int64_list.value.extend(step)
    return message.SerializeToString()


PINNED = [sequence(), record(content=b"bytes", path="a.png", label="cat"), record(n=list(range(70_000)))]


def test_sequences_sets_files_and_long_lists_keep_their_fingerprints():
    terms = fingerprints.terms_of(decoded(PINNED), "label", True, ())
    assert [*terms.rest.tolist(), terms.path.tolist(), terms.size.tolist()] == [
        [953838824419882371, 1109169017063488707, 8822078355172835974],
        [7964118773512174851, 674496086995458297, 2817144567749356968],
        [0, 9757566708052401432, 0],
        [66, 44, 193499],
    ]


def test_records_and_a_table_of_their_columns_have_the_same_terms():
    records = random_records(np.random.default_rng(0), 50, False)
    ours, theirs = (
        fingerprints.terms_of(batch, "s", True, ("s", "f"))
        for batch in (decoded(records), Decoded.of(decoding.decode(records, "test")))
    )
    np.testing.assert_equal(vars(ours), vars(theirs))
    assert (ours.without(()) == fingerprints.terms_of(decoded(records), "s", True, ()).rest).all()
