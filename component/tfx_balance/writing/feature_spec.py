"""The default feature spec of an artifact, from the given schema or from what the count saw."""

import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2

from tfx_balance.artifact.features import FeatureSpec
from tfx_balance.errors import BalanceError
from tfx_balance.planning.census import Features


def feature_spec(
    seen: Features, labelled: int, label_key: str, schema: schema_pb2.Schema | None
) -> FeatureSpec:
    inferred = {
        name: tf.io.FixedLenFeature([most], kind)
        if present == labelled and 0 < least == most
        else tf.io.VarLenFeature(kind)
        for name, (kind, present, least, most) in seen.items()
        if kind and name != label_key
    }
    inferred = {name: form._replace(dtype=tf.as_dtype(form.dtype)) for name, form in inferred.items()}
    return inferred if schema is None else _from_schema(schema, label_key, inferred)


def _from_schema(schema: schema_pb2.Schema, label_key: str, inferred: FeatureSpec) -> FeatureSpec:
    # Importing Transform takes seconds, and most runs have no schema.
    from tensorflow_transform.tf_metadata import schema_utils

    way_out = (
        "Give ClassBalancer the schema of these very examples (after Transform, its post_transform_schema)."
    )
    try:
        spec = dict(schema_utils.schema_as_feature_spec(schema).feature_spec)
    except ValueError as error:
        raise BalanceError(f"The schema gives no feature spec: {error}. {way_out}") from error
    spec.pop(label_key, None)
    may_vary = {
        feature.name for feature in schema.feature if feature.value_count.min < feature.value_count.max
    }
    for name, form in spec.items():
        found = inferred.get(name)
        wrong_type = isinstance(form, tf.io.FixedLenFeature | tf.io.VarLenFeature) and (
            found is not None and found.dtype != form.dtype
        )
        required = isinstance(form, tf.io.FixedLenFeature) and form.default_value is None
        if wrong_type or (required and _values(found) != _values(form)):
            raise BalanceError(
                f"The schema has feature {name!r} as {form}, but the records have {found or 'none'}. {way_out}"
            )
        if isinstance(form, tf.io.VarLenFeature) and found is not None and name not in may_vary:
            spec[name] = found
    return spec


def _values(form: object) -> int | None:
    return tf.TensorShape(form.shape).num_elements() if isinstance(form, tf.io.FixedLenFeature) else None
