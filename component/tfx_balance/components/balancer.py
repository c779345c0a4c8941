"""The ClassBalancer component, and the ClassReport artifact that it makes."""

import hashlib
import importlib
import inspect
import json
import logging
import os
import sys
import uuid
from types import ModuleType
from typing import Any, Literal

from tfx import types
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.dsl.components.common import resolver
from tfx.dsl.placeholder import placeholder
from tfx.orchestration.data_types import RuntimeParameter
from tfx.orchestration.experimental.interactive import visualizations
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from typing_extensions import Unpack

from tfx_balance.artifact.layout import FORMAT_VERSION, REPORT_HTML
from tfx_balance.components import wiring
from tfx_balance.components.executor import Executor
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.arguments import import_function
from tfx_balance.planning.settings import Options, Role, Settings, declarations, shows_options, with_role
from tfx_balance.reporting import page
from tfx_balance.storage import files
from tfx_balance.writing.times import check_split_times

_LOG = logging.getLogger(__name__)

# When `logging` was loaded, which in a notebook is before any module of the user's.
_STARTED = (_now := logging.makeLogRecord({})).created - _now.relativeCreated / 1000

# By the name of a module that was reloaded here, the source that it was loaded from.
_reloaded: dict[str, str] = {}


class ClassReport(types.Artifact):
    """A folder with `report.json` and `report.html`."""

    # Kubeflow v2 imports the class by this name, and allows no typed properties.
    TYPE_NAME = "tfx_balance.ClassReport"


class ClassReportVisualization(visualizations.ArtifactVisualization):
    ARTIFACT_TYPE = ClassReport

    def display(self, artifact: types.Artifact) -> None:
        from IPython import display

        display.display(display.HTML(page.framed(files.read(f"{artifact.uri}/{REPORT_HTML}").decode())))


visualizations.get_registry().register(ClassReportVisualization)


class ClassBalancerSpec(types.ComponentSpec):
    """Parameters are text or integers, which every orchestrator carries unchanged."""

    PARAMETERS = {  # noqa: RUF012
        **{
            name: ExecutionParameter(
                type=Any if Role.LATE in each.roles else each.encoding.kind, optional=True
            )
            for name, each in declarations(Settings).items()
        },
        # TFX's cache key ignores the package's version, so a new format must show here.
        "format_version": ExecutionParameter(type=int),
        # Nor does it see the code behind an import path.
        "derive_digest": ExecutionParameter(type=str, optional=True),
        # What only the wiring shows: the input was cut by group, and without `previous`.
        "unheld_groups": ExecutionParameter(type=int, optional=True),
        # Likewise, as JSON: the imported folders that a Transform made the input from.
        "imported": ExecutionParameter(type=str, optional=True),
    }
    INPUTS = {  # noqa: RUF012
        "examples": ChannelParameter(type=standard_artifacts.Examples),
        "schema": ChannelParameter(type=standard_artifacts.Schema, optional=True),
        "previous": ChannelParameter(type=standard_artifacts.Examples, optional=True),
    }
    OUTPUTS = {  # noqa: RUF012
        "balanced_examples": ChannelParameter(type=standard_artifacts.Examples),
        "class_statistics": ChannelParameter(type=standard_artifacts.ExampleStatistics),
        "anomalies": ChannelParameter(type=standard_artifacts.ExampleAnomalies),
        "class_report": ChannelParameter(type=ClassReport),
    }


class ClassBalancer(base_beam_component.BaseBeamComponent):
    """Writes splits with exact class counts, and the pools that `balanced_input_fn` reads.

    A record keeps its bytes, but for what `derive_fn` and `sample_weight_key` write. Sampling is uniform, and
    repeats are even. The same records and seed give the same splits, samples and order, whatever the input's
    order, its files or the runner.

    Outputs:
        balanced_examples: Every split. Those outside `balance_splits` keep their natural mix.
        class_statistics: TFDV statistics of the natural data: "All Examples" and a slice for each stratum.
        anomalies: Findings about the labels.
        class_report: `report.json` and `report.html`.

    Args:
        examples: Examples from ExampleGen or Transform: tf.Example, SequenceExample or Parquet.
        label_key: The feature that holds the class: one int64, one string or one whole float.
        schema: The examples' schema, from which the default feature spec is made. Inferred if absent.
        previous: Earlier `balanced_examples`, as `previous_splits` finds them. Nothing that they trained on
            is held out, and a class whose share has changed since then is a finding. A baseline or a
            `base_model` from outside the run needs it. False says that such a model has seen none of the records.
        per_class: The records of each stratum in a balanced split: "auto", "max", "min", "median", a number,
            a dict of label or stratum to number, or None for what each has. "auto" is "max" unless that would
            grow the split too much. A RuntimeParameter gives the same as text.
        balance_splits: The splits to balance.
        seed: Decides splits, samples and order. It may be a RuntimeParameter.
        split_ratios: Pools the input's splits and cuts these, stratum by stratum: `{"train": 8, "eval": 2}`.
        split_times: Pools the input's splits and cuts these by `time_key`, each from its start to before its
            end: `{"train": (None, "2024-05-01"), "eval": ("2024-06-01", None)}`. Other records are left out.
            A negative `timedelta` counts back from the latest time in the data.
        fold: `(i, k)` pools the input's splits; "eval" is then stratified fold i of k, and "train" the rest.
        id_key: The feature that identifies a record. It decides the order and the sample, and with `previous` a
            record keeps its split however its values change. Of one id's records, that of the latest span is kept.
        group_key: Records that share this feature's value, or the values of a list of features, stay in one of
            the new splits. Without new splits, the given ones are checked.
        time_key: Cuts by this feature: at `split_times`, or earliest first in the order of `split_ratios`.
        records_never_change: With `previous` and neither id nor group, promises that a record that is gone has
            not come back with other values. Without it, a run in which records both go and come is refused.
        separate_duplicates: Lets equal records go to different new splits, as separate observations.
        resplit_transformed: Allows new splits of Transform's output, for labels that only Transform can make.
        derive_fn: Makes features that the input lacks, such as the label, before the cut. It gets a NumPy array
            for each feature and returns a dict of new arrays. Give a function of an importable module, or its
            path: "labels.derive". When that module's file changes, it is loaded again and TFX's cache misses.
        keep: By split, the share to keep of a class or stratum: `{"train": {0: 0.02}}`. Others keep all.
            `per_class` then works on what is kept.
        weight_key: The feature that says how many real records each one stands for. It defaults to the weights
            of a ClassBalancer upstream, which a Transform in between must pass on.
        sample_weight_key: Appends a float feature to the records in `Split-*/`, whose sum over a stratum is its
            natural total, for Evaluator's `example_weight_key`. With `keep` it defaults to "sample_weight".
        attributes: Features whose values make a stratum together with the label, such as `["sex"]`.
        bins: The label is a number, and a stratum is a range of it. Give how many ranges, or their edges.
        multi_label: A record has any number of labels, and its stratum is the rarest of them.
        classes: All labels, in order of y.
        ignore_labels: Labels that count as unlabelled.
        one_hot: The label is the position of the 1 in a vector, or of each 1 with `multi_label`.
        feature_statistics: False skips TFDV, and leaves only class counts in `class_statistics`.

    Raises:
        BalanceError: An argument is wrong. Or, once the pipeline is put together, this balancer cuts new splits
            and an Evaluator's examples or its model's go around them, or an earlier model meets them without
            `previous`.
    """

    SPEC_CLASS = ClassBalancerSpec
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)

    @shows_options()
    def __init__(
        self,
        examples: types.BaseChannel,
        label_key: str,
        *,
        schema: types.BaseChannel | None = None,
        previous: types.BaseChannel | Literal[False] | None = None,
        **options: Unpack[Options[RuntimeParameter]],
    ) -> None:
        _check_channel("examples", examples, "example_gen.outputs['examples']")
        known: dict[str, Any] = dict(options)
        if "derive_fn" in known:
            known["derive_fn"] = _by_path(known["derive_fn"])
        late = {
            name: _with_default_kept(known.pop(name))
            for name in with_role(Role.LATE)
            if isinstance(known.get(name), RuntimeParameter | placeholder.Placeholder)
        }
        settings = Settings.from_options(label_key, known, Options)
        # What is known only at run time is checked then. A default can be checked now.
        Settings.from_properties(settings.to_properties() | {name: _default(late[name]) for name in late})
        check_split_times(settings.split_times)
        upstream = wiring.Upstream(examples)
        if upstream.is_transformed:
            settings.check_transformed()
        upstream.check_natural_totals()
        self._given_weight_key, self._keeps_splits = settings.weight_key, not settings.new_splits
        self._inherited = inherited = upstream.weights(settings.weight_key)
        if inherited:
            settings = settings.with_weights_of(*inherited)
        if schema is not None:
            _check_channel("schema", schema, "schema_gen.outputs['schema']")
        self._allows_earlier_models = previous is False
        previous = None if previous is False else previous
        if previous is not None:
            _check_channel("previous", previous, "resolver.outputs['examples']")
            wiring.look_back_at(self, previous)

        inputs = {"examples": examples, "schema": schema, "previous": previous}
        parameters = {**settings.to_properties(), **late, "format_version": FORMAT_VERSION}
        self._watches_source = False
        if settings.derive_fn is not None:
            digest = _derive_digest(parameters["derive_fn"])
            parameters["derive_digest"], self._watches_source = digest or uuid.uuid4().hex, bool(digest)
        outputs = {
            name: types.Channel(type=output.type) for name, output in ClassBalancerSpec.OUTPUTS.items()
        }
        super().__init__(spec=ClassBalancerSpec(**inputs, **parameters, **outputs))

    @staticmethod
    def previous_splits() -> resolver.Resolver:
        """A resolver that finds the latest output of the ClassBalancer that it is given to.

            previous = ClassBalancer.previous_splits()
            splitter = ClassBalancer(examples, "label", fold=(0, 5), previous=previous.outputs["examples"])

        Add it to the pipeline's components. It finds nothing on the first run. Nobody types the balancer's
        id, so no slip can leave the resolver empty for ever while the splits quietly move.
        """
        # A plain Resolver, since the launcher knows resolvers by their exact class.
        latest = resolver.Resolver(wiring.LatestIfAnyStrategy, examples=wiring.EarlierOutputs())
        return latest.with_id("PreviousSplits")

    @property
    def exec_properties(self) -> dict[str, Any]:
        """Every runner's compiler asks for these once the pipeline is whole, so the wiring is read here."""
        upstream = wiring.Upstream(self.inputs["examples"])
        upstream.check_later_edges(self.id, self._given_weight_key, self._inherited)
        wiring.check_evaluators(self)
        if not self._allows_earlier_models:
            wiring.check_earlier_models(self)
        properties = self.spec.exec_properties
        if imported := upstream.imported:
            properties["imported"] = json.dumps(imported)
        if self._keeps_splits and upstream.has_unheld_groups:
            properties["unheld_groups"] = 1
        if self._watches_source:
            # A notebook may run one component again after an edit.
            properties["derive_digest"] = _derive_digest(properties["derive_fn"]) or uuid.uuid4().hex
        return properties

    @property
    def type(self) -> str:
        """A missing edge is looked for here, since `exec_properties` is also read while the edges are being made."""
        wiring.check_previous_runs(self)
        return self.get_class_type()


def _check_channel(argument: str, value: object, example: str) -> None:
    if not isinstance(value, types.BaseChannel):
        raise BalanceError(f"{argument} must be a channel, such as {example}, not {type(value).__name__}.")


def _by_path(function: Any) -> Any:
    """A module's function is known by its path, also if the module has been loaded again since it was imported."""
    module = inspect.getmodule(function) if inspect.isfunction(function) else None
    if module and module.__name__ != "__main__":
        current = getattr(module, function.__qualname__, None)
        if module.__name__ in _reloaded and inspect.isfunction(current):
            return current
    return function


def _reload_if_edited(module: ModuleType | None, always: bool = False) -> bool:
    """Python would go on running the old code, while workers and the digest read the file."""
    spec = getattr(module, "__spec__", None)
    if not module or not spec or module.__name__ == "__main__" or getattr(spec, "_initializing", False):
        return False
    try:
        source, path = inspect.getsource(module), inspect.getfile(module)
        is_edited = os.path.getmtime(path) > _STARTED and _reloaded.get(module.__name__) != source
    except (OSError, TypeError):
        return False
    if is_edited or always:
        try:
            # importlib.reload would trust the cached bytecode after an edit of the same length in the same second.
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            raise BalanceError(
                f"{path} has {arg('derive_fn')}, and fails since its edit: {error!r}. Mend it."
            ) from error
        _reloaded[module.__name__] = source
    return is_edited


def _derive_digest(path: str) -> str | None:
    """Checks the function at an import path, and returns a text that changes with the source of its module.

    A module may exist only where the component runs. Its source is then unknown, and the result is None.
    """
    module_name, _, name = path.rpartition(".")
    named = sys.modules.get(module_name)
    # The module that the path names may have imported the function from another.
    home = inspect.getmodule(getattr(named, name, None))
    _reload_if_edited(named, always=home is not named and _reload_if_edited(home))
    try:
        function = import_function("derive_fn", path)
    except BalanceError as error:
        if not isinstance(error.__cause__, ModuleNotFoundError):
            raise
        _LOG.warning("%s It is tried again when the component runs, and TFX's cache will not hit.", error)
        return None
    try:
        inspect.signature(function).bind("rows")
    except TypeError as error:
        raise BalanceError(
            f"{arg('derive_fn', path)} must take one argument, the records' features by name: {error}."
        ) from None
    modules = [importlib.import_module(module_name), inspect.getmodule(function) or function]
    try:
        return hashlib.sha256("".join(map(inspect.getsource, modules)).encode()).hexdigest()
    except (OSError, TypeError):
        return None


class _Zero(int):
    """TFX's compiler asks `if default`, and so would take a plain 0 for no default at all."""

    def __bool__(self) -> bool:
        return True


def _with_default_kept(value: Any) -> Any:
    if isinstance(value, RuntimeParameter) and value.ptype is int and value.default == 0:
        return RuntimeParameter(value.name, int, _Zero(), value.description)
    return value


def _default(value: Any) -> Any:
    """None where there is no default, or where it is one of Airflow's templates, such as "{{ ds_nodash }}"."""
    default = value.default if isinstance(value, RuntimeParameter) else None
    return None if isinstance(default, str) and default.startswith("{{") else default
