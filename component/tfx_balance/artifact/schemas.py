"""The features that a schema gives, checked against what the records hold."""

from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_transform.tf_metadata import schema_utils

from tfx_balance.artifact import features
from tfx_balance.artifact.features import Features
from tfx_balance.errors import BalanceError

_WAY_OUT = (
    "Give ClassBalancer the schema of these very examples (after Transform, its post_transform_schema)."
)


def features_of(schema: schema_pb2.Schema, label_key: str, inferred: Features) -> Features:
    try:
        spec = dict(schema_utils.schema_as_feature_spec(schema).feature_spec)
    except ValueError as error:
        raise BalanceError(f"The schema gives no feature spec: {error}. {_WAY_OUT}") from error
    spec.pop(label_key, None)
    may_vary = {entry.name for entry in schema.feature if entry.value_count.min < entry.value_count.max}
    described = {}
    for name, entry in spec.items():
        feature, found = features.from_tensorflow(entry), inferred.get(name)
        assert feature is not None
        wrong_type = feature.form in ("dense", "list") and found is not None and found.type != feature.type
        required = feature.form == "dense" and feature.default is None
        if wrong_type or (
            required and not (found and found.form == "dense" and found.length == feature.length)
        ):
            raise BalanceError(
                f"The schema has feature {name!r} as {feature}, but the records have {found or 'none'}. {_WAY_OUT}"
            )
        described[name] = found if found and feature.form == "list" and name not in may_vary else feature
    return described
