"""The ClassBalancer component."""

from typing import Any

from tfx import types
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.dsl.placeholder import placeholder
from tfx.orchestration.data_types import RuntimeParameter
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from typing_extensions import Unpack

from tfx_balance.artifact.layout import FORMAT_VERSION
from tfx_balance.components.class_report import ClassReport
from tfx_balance.components.executor import Executor
from tfx_balance.errors import BalanceError
from tfx_balance.planning.settings import PROPERTY_TYPES, Options, Settings, shows_options

_LATE = (RuntimeParameter, placeholder.Placeholder)


class ClassBalancerSpec(types.ComponentSpec):
    """Parameters are text or integers, which every orchestrator carries unchanged."""

    PARAMETERS = {  # noqa: RUF012
        **{name: ExecutionParameter(type=kind, optional=True) for name, kind in PROPERTY_TYPES.items()},
        # A RuntimeParameter may give a number or text.
        "per_class": ExecutionParameter(type=Any),
        # TFX's cache key ignores the package's version, so a new format must show here.
        "format_version": ExecutionParameter(type=int),
    }
    INPUTS = {  # noqa: RUF012
        "examples": ChannelParameter(type=standard_artifacts.Examples),
        "schema": ChannelParameter(type=standard_artifacts.Schema, optional=True),
    }
    OUTPUTS = {  # noqa: RUF012
        "balanced_examples": ChannelParameter(type=standard_artifacts.Examples),
        "class_statistics": ChannelParameter(type=standard_artifacts.ExampleStatistics),
        "anomalies": ChannelParameter(type=standard_artifacts.ExampleAnomalies),
        "class_report": ChannelParameter(type=ClassReport),
    }


class ClassBalancer(base_beam_component.BaseBeamComponent):
    """Writes splits with exact class counts, and the pools that `balanced_input_fn` reads.

    Record bytes never change, sampling is uniform, and repeats are even. The same input and seed give the
    same records in the same order on any runner.

    Outputs:
        balanced_examples: Every split. Those outside `balance_splits` keep their natural mix.
        class_statistics: TFDV statistics of the natural data: "All Examples" and a slice for each class.
        anomalies: Findings about the labels.
        class_report: `report.json` and `report.html`.

    Args:
        examples: tf.Example records, from ExampleGen or Transform.
        label_key: The feature that holds the class: one int64, one string or one whole float.
        per_class: The records of each class in a balanced split: "max", "min", "median", a number, a dict of
            label to number, or None for what each has. A RuntimeParameter gives the same as text.
        balance_splits: The splits to balance.
        seed: Decides splits, samples and order. It may be a RuntimeParameter.
        split_ratios: Pools the input's splits and cuts these, class by class: `{"train": 8, "eval": 2}`.
        fold: `(i, k)` pools the input's splits; "eval" is then stratified fold i of k, and "train" the rest.
        group_key: Records that share this feature's value stay in one of the new splits.
        classes: All labels, in order of y.
        ignore_labels: Labels that count as unlabelled.
        one_hot: The label is the position of the 1 in a vector.
        schema: The examples' schema, from which the default feature spec is made. Inferred if absent.
        feature_statistics: False skips TFDV, and leaves only class counts in `class_statistics`.

    Raises:
        BalanceError: An argument is wrong.
    """

    SPEC_CLASS = ClassBalancerSpec
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)

    @shows_options
    def __init__(
        self,
        examples: types.BaseChannel,
        label_key: str,
        *,
        schema: types.BaseChannel | None = None,
        **options: Unpack[Options[RuntimeParameter]],
    ) -> None:
        if not isinstance(examples, types.BaseChannel):
            raise BalanceError(
                f"examples must be a channel, such as example_gen.outputs['examples'], not {type(examples).__name__}."
            )
        known: dict[str, Any] = dict(options)
        late = {name: known.pop(name) for name in ("per_class", "seed") if isinstance(known.get(name), _LATE)}
        # What is known only at run time is checked then. A default can be checked now.
        known |= {
            k: v.default for k, v in late.items() if isinstance(v, RuntimeParameter) and v.default is not None
        }
        settings = Settings(label_key, **known)
        outputs = {
            name: types.Channel(type=output.type) for name, output in ClassBalancerSpec.OUTPUTS.items()
        }
        parameters = {**settings.to_properties(), **late, "format_version": FORMAT_VERSION}
        super().__init__(spec=ClassBalancerSpec(examples=examples, schema=schema, **parameters, **outputs))
