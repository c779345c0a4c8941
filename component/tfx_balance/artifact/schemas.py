"""The features that a schema gives, checked against what the records hold.

TFX's own rules turn the schema into tensors. What TFDV allows and those rules refuse is read as the plain
lists that it is stored as.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.tfxio import tensor_representation_util as tensors

from tfx_balance.artifact import features
from tfx_balance.artifact.features import Feature, Features
from tfx_balance.errors import BalanceError

_WAY_OUT = (
    "Give ClassBalancer the schema of these very examples (after Transform, its post_transform_schema)."
)
_PLAIN_TYPES = (schema_pb2.INT, schema_pb2.FLOAT, schema_pb2.BYTES)


def features_of(schema: schema_pb2.Schema, label_key: str, inferred: Features) -> Features:
    """`inferred` is what the records alone would give."""
    columns = {column.name: column for column in _columns(schema, inferred)}
    described = _feature_lists(schema, inferred)
    for name, feature in _tensors(schema, columns):
        source = feature.value_key or name
        if source != label_key:
            described[name] = _checked(name, feature, columns[source], inferred.get(source))
    return described


def _columns(schema: schema_pb2.Schema, inferred: Features) -> Iterator[schema_pb2.Feature]:
    """The schema's features of the record's context, as far as they can be parsed."""
    for declared in schema.feature:
        found = inferred.get(declared.name)
        only_elsewhere = (declared.in_environment or declared.not_in_environment) and not found
        if declared.type in _PLAIN_TYPES and not only_elsewhere and not (found and found.in_sequence):
            column = schema_pb2.Feature()
            column.CopyFrom(declared)
            if column.presence.min_fraction != 1:
                column.ClearField("shape")
            yield column


def _feature_lists(schema: schema_pb2.Schema, inferred: Features) -> Features:
    """Those of SequenceExamples. A schema has them inside a struct; one without any says nothing of them."""
    named = {inner.name for outer in schema.feature for inner in outer.struct_domain.feature}
    return {
        name: found for name, found in inferred.items() if found.in_sequence and (name in named or not named)
    }


def _tensors(
    schema: schema_pb2.Schema, columns: dict[str, schema_pb2.Feature]
) -> Iterator[tuple[str, Feature]]:
    declared = dict(tensors.GetTensorRepresentationsFromSchema(schema) or {})
    # One at a time, since several may share an index, and one may have an index that does not start at 0.
    for sparse in schema.sparse_feature:
        keys = {sparse.value_feature.name, *(index.name for index in sparse.index_feature)}
        alone = schema_pb2.Schema(
            feature=[columns[key] for key in keys & set(columns)], sparse_feature=[sparse]
        )
        with contextlib.suppress(ValueError):
            found = tensors.InferTensorRepresentationsFromSchema(alone).get(sparse.name)
            if found is not None and found.HasField("sparse_tensor"):
                declared.setdefault(sparse.name, found)
    plain = schema_pb2.Schema(
        feature=columns.values(),
        represent_variable_length_as_ragged=schema.represent_variable_length_as_ragged,
    )
    tensors.SetTensorRepresentationsInSchema(
        plain, {n: t for n, t in declared.items() if _reads_only(t, columns)}
    )
    for name, tensor in tensors.InferTensorRepresentationsFromMixedSchema(plain).items():
        column = columns[tensors.GetSourceValueColumnFromTensorRepresentation(tensor).initial_step()]
        try:
            feature = features.from_tensorflow(tensors.CreateTfExampleParserConfig(tensor, column.type))
        except (ValueError, NotImplementedError) as error:
            raise BalanceError(f"The schema gives no way to read {name!r}: {error}. {_WAY_OUT}") from error
        if feature is not None:
            # Only sparse and ragged features can be parsed under a name other than their column's.
            yield name if feature.value_key else column.name, feature


def _reads_only(tensor: schema_pb2.TensorRepresentation, columns: dict[str, schema_pb2.Feature]) -> bool:
    paths = tensors.GetSourceColumnsFromTensorRepresentation(tensor) if tensor.WhichOneof("kind") else []
    return bool(paths) and all(len(path.steps()) == 1 and path.initial_step() in columns for path in paths)


def _checked(name: str, feature: Feature, column: schema_pb2.Feature, found: Feature | None) -> Feature:
    required = feature.form == "dense" and feature.default is None
    fits = found is not None and found.form == "dense" and found.length == feature.length
    if (found and found.type != feature.type) or (required and not fits):
        raise BalanceError(
            f"The schema has feature {name!r} as {feature}, but the records have {found or 'none'}. {_WAY_OUT}"
        )
    if feature.form != "list":
        return feature
    if column.value_count.min < column.value_count.max and column.value_count.max > 1:
        return dataclasses.replace(feature, most=(found.length or found.most) if found else 0)
    if column.value_count.min < column.value_count.max or found is None:
        length = max(column.value_count.max, 1)
        return (
            found
            if found and found.form == "list"
            else dataclasses.replace(feature, least=length, most=length)
        )
    return found
