"""Protobuf classes with the fields of tf.train.Example and SequenceExample, which need no TensorFlow.

`Example` keeps the fields that it does not know, such as the feature lists of a SequenceExample.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

_DEFINITION = """
name: "example.proto" syntax: "proto3"
message_type { name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type: TYPE_MESSAGE type_name: ".FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".Int64List" oneof_index: 0 }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Features.FeatureEntry" }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" }
  }
}
message_type { name: "Example" field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" } }
message_type {
  name: "FeatureList"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Feature" }
}
message_type {
  name: "FeatureLists"
  field {
    name: "feature_list" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE
    type_name: ".FeatureLists.FeatureListEntry"
  }
  nested_type {
    name: "FeatureListEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".FeatureList" }
  }
}
message_type {
  name: "SequenceExample"
  field { name: "context" number: 1 type: TYPE_MESSAGE type_name: ".Features" }
  field { name: "feature_lists" number: 2 type: TYPE_MESSAGE type_name: ".FeatureLists" }
}
"""


def _make_classes(*names: str) -> list[Any]:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_DEFINITION, descriptor_pb2.FileDescriptorProto()))
    # Protobuf 4 replaced the factory by a function.
    make = (
        getattr(message_factory, "GetMessageClass", None) or message_factory.MessageFactory(pool).GetPrototype
    )
    return [make(pool.FindMessageTypeByName(name)) for name in names]


Example, SequenceExample = _make_classes("Example", "SequenceExample")


def written_again(record: bytes) -> bytes | None:
    """The record as protobuf lays it out, with each name once and no unknown field. None if it is malformed."""
    # A tf.Example parses as a SequenceExample that has only a context.
    message, clean = SequenceExample(), SequenceExample()
    try:
        # Protobuf 3.20 stops at some faults with no error.
        if message.ParseFromString(record) != len(record):
            return None
    except (DecodeError, UnicodeDecodeError):
        return None
    # Protobuf 3.20 would leave the unknown fields in a map, so its entries are copied one by one.
    for entries, copies in (
        (message.context.feature, clean.context.feature),
        (message.feature_lists.feature_list, clean.feature_lists.feature_list),
    ):
        for name, value in entries.items():
            value.DiscardUnknownFields()
            copies[name].CopyFrom(value)
    return bytes(clean.SerializeToString())
