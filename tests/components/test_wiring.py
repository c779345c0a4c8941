"""What is refused or inherited because of how a pipeline is wired."""

import pytest
import tensorflow_model_analysis as tfma
from tfx import v1 as tfx
from tfx.dsl.compiler import compiler
from tfx.dsl.context_managers import dsl_context_registry
from tfx.orchestration.beam.beam_dag_runner import BeamDagRunner
from tfx.orchestration.pipeline import PipelineInputs
from tfx.types import channel

from tests.support import kubeflow
from tests.support.components import balance, execute, pipeline, run_pipeline, write_examples
from tests.support.records import record, sorted_records
from tfx_balance import BalanceError, ClassBalancer, ClassSummary

artifacts, dsl = tfx.types.standard_artifacts, tfx.dsl.experimental
Input, Output = tfx.dsl.components.InputArtifact, tfx.dsl.components.OutputArtifact


@tfx.dsl.components.component
def Partition(
    examples: Input[artifacts.Examples], first: Output[artifacts.Examples], second: Output[artifacts.Examples]
):
    pass


class Steps:
    """Adds components to a pipeline. Each method returns its component's main output."""

    def __init__(self):
        self.nodes = []
        self.raw = self.source()

    def add(self, node, output):
        taken = sum(type(other) is type(node) for other in self.nodes)
        self.nodes.append(node.with_id(f"{type(node).__name__}{taken or ''}"))
        return node.outputs[output]

    def source(self):
        return self.add(tfx.components.CsvExampleGen("data"), "examples")

    def balance(self, examples, **arguments):
        return self.add(
            ClassBalancer(examples, "label", **{"per_class": None} | arguments), "balanced_examples"
        )

    def cut(self, examples=None, fold=0, **arguments):
        return self.balance(examples or self.raw, fold=(fold, 3), **arguments)

    def transform(self, examples):
        schema = self.add(tfx.dsl.Importer("schema", artifacts.Schema), "result")
        node = tfx.components.Transform(examples, schema, preprocessing_fn="user.preprocessing_fn")
        return self.add(node, "transformed_examples")

    def partition(self, examples):
        return self.add(node := Partition(examples=examples), "first"), node.outputs["second"]

    def tune(self, examples):
        return self.add(tfx.components.Tuner(examples, tuner_fn="user.tuner_fn"), "best_hyperparameters")

    def train(self, examples, **inputs):
        return self.add(tfx.components.Trainer(examples=examples, run_fn="user.run_fn", **inputs), "model")

    def resolve(self, output, spans=None, by_id=True):
        """By a query, as a resolver must be wired to see earlier runs."""
        query = tfx.dsl.Channel(
            type=output.type, producer_component_id=output.producer_component_id if by_id else None
        )
        if spans:
            chosen = tfx.proto.StaticRange(start_span_number=spans[0], end_span_number=spans[1])
            config = {"range_config": tfx.proto.RangeConfig(static_range=chosen)}
            node = tfx.dsl.Resolver(dsl.SpanRangeStrategy, config, found=query)
        else:
            node = tfx.dsl.Resolver(dsl.LatestArtifactStrategy, found=query)
        node.add_upstream_node(output.producer_component)
        return self.add(node, "found")

    def behind_a_late_edge(self, output, add_the_rest):
        """A resolver of `output` and a Transform, where the resolver gets its edge after all else is made."""
        query = tfx.dsl.Channel(
            type=output.type, producer_component_id=output.producer_component_id, output_key=output.output_key
        )
        node = tfx.dsl.Resolver(dsl.LatestArtifactStrategy, found=query)
        add_the_rest(self.transform(self.add(node, "found")))
        node.add_upstream_node(output.producer_component)

    def last_model(self):
        query = tfx.dsl.Channel(type=artifacts.Model)
        return self.add(tfx.dsl.Resolver(dsl.LatestArtifactStrategy, model=query), "model")

    def evaluate(self, model, examples, **inputs):
        node = tfx.components.Evaluator(examples, model, eval_config=tfma.EvalConfig(), **inputs)
        return self.add(node, "blessing")


@pytest.fixture
def steps():
    with dsl_context_registry.new_registry():
        yield Steps()


# Each gives a model, and the examples that it is scored on.
LEAKS = {
    "directly": lambda s: (s.train(s.cut()), s.raw),
    "Transform and a second balancer": lambda s: (s.train(s.balance(s.transform(s.cut()))), s.raw),
    "a Transform beside the cut": lambda s: (s.train(s.cut()), s.transform(s.raw)),
    "a balancer beside the cut": lambda s: (s.train(s.cut()), s.balance(s.raw)),
    "the Transform before the cut": lambda s: (
        s.train(s.cut(t := s.transform(s.raw), resplit_transformed=True)),
        t,
    ),
    "another fold": lambda s: (s.train(s.cut()), s.cut(fold=1)),
    "another seed": lambda s: (s.train(s.cut()), s.cut(seed=1)),
    "an earlier cut": lambda s: (s.train(s.cut(first := s.cut(), fold=1)), first),
    "a union": lambda s: (s.train(cut := s.cut()), channel.union([cut, s.raw])),
    "one of the pooled sources": lambda s: (s.train(s.cut(channel.union([s.source(), s.raw]))), s.raw),
    "a resolver before the cut": lambda s: (s.train(s.cut(s.resolve(s.raw))), s.raw),
    "a resolver after the cut": lambda s: (s.train(s.resolve(s.cut())), s.raw),
    "a resolver on each side": lambda s: (s.train(s.cut(s.resolve(s.raw))), s.resolve(s.raw)),
    "spans that overlap": lambda s: (s.train(s.cut(s.resolve(s.raw, (1, 5)))), s.resolve(s.raw, (5, 6))),
    "the latest model": lambda s: (s.resolve(s.train(s.cut()), by_id=False), s.raw),
    "Tuner and Trainer": lambda s: (s.train(cut := s.cut(), hyperparameters=s.tune(cut)), s.raw),
    "Tuner alone": lambda s: (s.train(s.raw, hyperparameters=s.tune(s.cut())), s.raw),
    "a base model": lambda s: (s.train(s.source(), base_model=s.train(s.cut())), s.raw),
    "the user's component before": lambda s: (s.train(s.cut(s.partition(s.raw)[0])), s.raw),
    "the user's component after": lambda s: (s.train(s.partition(s.cut())[0]), s.raw),
    "the user's component beside": lambda s: (s.train(s.cut()), s.partition(s.raw)[0]),
    "training before the cut": lambda s: (s.train(s.transform(s.raw)), s.cut()),
}

SOUND = {
    "the cut": lambda s: (s.train(cut := s.cut()), cut),
    "the cut, before Transform": lambda s: (s.train(s.balance(s.transform(cut := s.cut()))), cut),
    "the second balancer": lambda s: (s.train(last := s.balance(s.transform(s.cut()))), last),
    "a resolver of the cut": lambda s: (s.train(cut := s.cut(s.resolve(s.raw))), s.resolve(cut)),
    "no new splits": lambda s: (s.train(s.balance(s.transform(s.raw))), s.raw),
    "the same cut, made twice": lambda s: (s.train(s.cut()), s.cut(per_class="max")),
    "a holdout source": lambda s: (s.train(s.cut()), s.source()),
    "holdout spans": lambda s: (s.train(s.cut(s.resolve(s.raw, (1, 5)))), s.resolve(s.raw, (6, 6))),
    "the user's own holdout": lambda s: (s.train(s.cut((parts := s.partition(s.raw))[0])), parts[1]),
    "an unrelated model": lambda s: (s.train(s.cut()) and s.train(s.raw), s.raw),
    "a model of other data": lambda s: (s.train(s.source()), s.cut()),
    "an imported model": lambda s: (
        s.train(s.cut()) and s.add(tfx.dsl.Importer("m", artifacts.Model), "result"),
        s.raw,
    ),
}


@pytest.mark.parametrize("case", LEAKS)
def test_an_evaluator_and_its_model_on_different_sides_of_a_cut_are_refused(steps, tmp_path, case):
    steps.evaluate(*LEAKS[case](steps))
    with pytest.raises(BalanceError, match="without passing that cut"):
        compiler.Compiler().compile(pipeline(steps.nodes, tmp_path))


@pytest.mark.parametrize("case", SOUND)
def test_sound_wiring_compiles(steps, tmp_path, case):
    model, examples = SOUND[case](steps)
    steps.evaluate(model, examples, baseline_model=model)
    assert len(compiler.Compiler().compile(pipeline(steps.nodes, tmp_path)).nodes) == len(steps.nodes)


def test_an_evaluator_under_a_condition_is_checked_too(steps, tmp_path):
    model = steps.train(steps.cut())
    with tfx.dsl.Cond(model.future()[0].uri != ""):
        steps.evaluate(model, steps.raw)
    with pytest.raises(BalanceError, match="without passing that cut"):
        compiler.Compiler().compile(pipeline(steps.nodes, tmp_path))


def test_a_model_that_starts_from_its_own_last_version(steps, tmp_path):
    cut = steps.cut(previous=False)
    steps.evaluate(steps.train(cut, base_model=steps.last_model()), cut)
    assert len(compiler.Compiler().compile(pipeline(steps.nodes, tmp_path)).nodes) == 5


@pytest.mark.parametrize(
    "start",
    [run_pipeline, kubeflow.compile_job, lambda nodes, root: BeamDagRunner().run(pipeline(nodes, root))],
    ids=["local", "Kubeflow v2", "Beam"],
)
def test_every_runner_refuses_before_any_work_and_gives_the_right_wiring(steps, tmp_path, start):
    steps.evaluate(steps.train(steps.transform(steps.cut())), steps.raw)
    with pytest.raises(BalanceError) as refusal:
        start(steps.nodes, tmp_path)
    assert "come from CsvExampleGen.outputs['examples']" in str(refusal.value)
    assert "Give Evaluator examples=ClassBalancer.outputs['balanced_examples']" in str(refusal.value)
    assert not any(tmp_path.iterdir())


THINNED = {"keep": {"train": {0: 0.1}}}


@pytest.mark.parametrize(
    ("upstream", "expected"),
    [
        (lambda s: s.transform(s.cut(**THINNED)), "sample_weight"),
        (lambda s: s.transform(s.resolve(s.cut(sample_weight_key="w", weight_key="given"))), "w"),
        (lambda s: s.transform(s.cut(weight_key="given")), "given"),
        (lambda s: s.transform(s.balance(s.partition(s.cut(**THINNED))[0])), "sample_weight"),
        (lambda s: s.transform(s.cut()), None),
        (lambda s: s.cut(**THINNED) and s.transform(s.raw), None),
    ],
)
def test_weights_are_inherited_from_the_nearest_balancer_upstream(steps, upstream, expected):
    examples = upstream(steps)
    assert ClassBalancer(examples, "label").exec_properties.get("weight_key") == expected
    assert ClassBalancer(examples, "label", weight_key="renamed").exec_properties["weight_key"] == "renamed"


@pytest.mark.parametrize(
    ("given", "expected"), [(None, "sample_weight"), ("sample_weight", "sample_weight"), ("w", None)]
)
def test_inherited_sample_weights_are_written_again(steps, given, expected):
    balancer = ClassBalancer(steps.transform(steps.cut(**THINNED)), "label", weight_key=given)
    assert balancer.exec_properties.get("sample_weight_key") == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"group_key": "user"}, 1), ({"group_key": "user", "previous": True}, None), ({}, None)],
)
def test_a_balancer_knows_if_groups_upstream_are_cut_anew_on_every_run(steps, arguments, expected):
    if arguments.get("previous"):
        arguments = arguments | {"previous": ClassBalancer.previous_splits().outputs["examples"]}
    examples = steps.transform(steps.cut(**arguments))
    assert ClassBalancer(examples, "label").exec_properties.get("unheld_groups") == expected


@pytest.mark.parametrize("checked", [{}, {"group_key": "user"}])
def test_such_spans_are_pooled_only_if_their_groups_can_be_checked(steps, tmp_path, checked):
    wired, patterns = steps.transform(steps.cut(group_key="user")), []
    for day in "12":
        records = [record(label=i % 2, user=f"{day}-{i}") for i in range(8)]
        examples = write_examples(tmp_path / day, {"train": records})
        patterns += execute(examples, tmp_path / f"out-{day}", channel=wired, **checked).pattern()
    if checked:
        assert ClassSummary.load(patterns).counts == {0: 8, 1: 8}
    else:
        with pytest.raises(BalanceError, match=r"each cut by group.* previous, or .* group_key too"):
            ClassSummary.load(patterns)


def test_the_weights_from_before_a_thinning_give_way_to_its_sample_weights(steps):
    examples = steps.transform(steps.cut(weight_key="w", **THINNED))
    assert ClassBalancer(examples, "label", weight_key="w").exec_properties["weight_key"] == "sample_weight"


def test_weights_under_two_names_are_not_pooled(steps):
    both = channel.union([steps.balance(steps.source(), sample_weight_key=name) for name in "ab"])
    with pytest.raises(BalanceError, match="different features, 'a', 'b'"):
        ClassBalancer(both, "label")


# Each brings a model of an earlier run together with the cut.
EARLIER_MODELS = {
    "a baseline": lambda s, cut: s.evaluate(s.train(cut), cut, baseline_model=s.last_model()),
    "a base model": lambda s, cut: s.train(s.balance(s.transform(cut)), base_model=s.last_model()),
    "an imported baseline": lambda s, cut: s.evaluate(
        s.train(cut), cut, baseline_model=s.add(tfx.dsl.Importer("m", artifacts.Model), "result")
    ),
    "a baseline that starts from one": lambda s, cut: s.evaluate(
        s.train(cut), cut, baseline_model=s.train(s.source(), base_model=s.last_model())
    ),
}
BY_TIME = {"split_ratios": {"train": 4, "eval": 1}, "time_key": "day"}


@pytest.mark.parametrize("case", EARLIER_MODELS)
@pytest.mark.parametrize("cut", [{"fold": (0, 3)}, BY_TIME | {"group_key": "user"}])
def test_an_earlier_model_needs_previous(steps, tmp_path, case, cut):
    EARLIER_MODELS[case](steps, steps.balance(steps.raw, **cut))
    with pytest.raises(BalanceError, match=r"from outside this run.*previous_splits\(\).*previous=False"):
        compiler.Compiler().compile(pipeline(steps.nodes, tmp_path))


@pytest.mark.parametrize("case", EARLIER_MODELS)
@pytest.mark.parametrize(
    "cut",
    [
        lambda s: s.cut(previous=s.add(ClassBalancer.previous_splits(), "examples")),
        lambda s: s.cut(s.cut(), fold=1, previous=s.add(ClassBalancer.previous_splits(), "examples")),
        lambda s: s.cut(previous=False),
        lambda s: s.balance(s.raw, **BY_TIME),
        lambda s: s.balance(s.raw),
    ],
    ids=["previous", "previous on the last cut", "the user knows", "by time", "no new splits"],
)
def test_an_earlier_model_is_accepted_where_the_splits_hold(steps, tmp_path, case, cut):
    EARLIER_MODELS[case](steps, cut(steps))
    assert len(compiler.Compiler().compile(pipeline(steps.nodes, tmp_path)).nodes) == len(steps.nodes)


def test_an_earlier_baseline_is_accepted_on_a_holdout_source(steps, tmp_path):
    steps.evaluate(steps.train(steps.cut()), steps.source(), baseline_model=steps.last_model())
    assert len(compiler.Compiler().compile(pipeline(steps.nodes, tmp_path)).nodes) == len(steps.nodes)


@pytest.mark.parametrize(
    ("amounts", "is_refused"),
    [
        ({"per_class": "auto"}, True),
        ({"per_class": "min", "weight_key": "w"}, True),
        ({"per_class": dsl.RuntimeParameter("per_class", str)}, True),
        ({"per_class": {1: 0}, "sample_weight_key": "s"}, True),
        ({"per_class": "min", "sample_weight_key": "s"}, False),
        ({"per_class": "auto", "balance_splits": []}, False),
        ({"per_class": "auto", "multi_label": True}, False),
        ({"seed": dsl.RuntimeParameter("seed", int)}, False),
    ],
)
def test_a_balancer_before_transform_must_keep_the_natural_totals(steps, amounts, is_refused):
    examples = steps.transform(steps.cut(**amounts))
    if is_refused:
        with pytest.raises(BalanceError, match=r"natural counts wrong\. Give ClassBalancer per_class=None"):
            steps.balance(examples)
    else:
        steps.balance(examples)


@pytest.mark.parametrize(
    ("amounts", "message"),
    [
        ({"per_class": "max"}, "repeats, samples or drops"),
        ({"keep": {"train": {0: 0.1}}}, "add_upstream_node before"),
    ],
)
def test_a_balancer_behind_an_edge_that_is_added_late_is_seen(steps, tmp_path, amounts, message):
    steps.behind_a_late_edge(steps.cut(**amounts), steps.balance)
    with pytest.raises(BalanceError, match=message):
        compiler.Compiler().compile(pipeline(steps.nodes, tmp_path))


def parameters_of(steps, tmp_path, node_id):
    nodes = compiler.Compiler().compile(pipeline(steps.nodes, tmp_path)).nodes
    (node,) = (each.pipeline_node for each in nodes if each.pipeline_node.node_info.id == node_id)
    return {name: value.field_value for name, value in node.parameters.parameters.items()}


def test_groups_that_are_cut_anew_behind_a_late_edge_are_seen(steps, tmp_path):
    steps.behind_a_late_edge(steps.cut(group_key="user"), steps.balance)
    assert parameters_of(steps, tmp_path, "ClassBalancer1")["unheld_groups"].int_value == 1


def test_an_importer_behind_a_late_edge_is_seen_and_leaves_twin_cuts_alike(steps, tmp_path):
    def score_on_a_twin(examples):
        cut = {"resplit_transformed": True}
        steps.evaluate(steps.train(steps.cut(examples, **cut)), steps.cut(examples, per_class="max", **cut))

    steps.behind_a_late_edge(
        steps.add(tfx.dsl.Importer("old", artifacts.Examples), "result"), score_on_a_twin
    )
    assert parameters_of(steps, tmp_path, "ClassBalancer")["imported"].string_value == '["old"]'


@pytest.mark.parametrize(
    ("amounts", "expected"),
    [({"keep": {"train": {0: 0.1}}, "per_class": None}, {0: 100, 1: 5}), ({"per_class": "min"}, None)],
)
def test_natural_totals_are_followed_through_an_importer_and_transform(steps, tmp_path, amounts, expected):
    first = balance(tmp_path / "first", sorted_records({0: 100, 1: 5}), **amounts)
    wired = steps.transform(steps.add(tfx.dsl.Importer(first.root, artifacts.Examples), "result"))
    rewritten = write_examples(tmp_path / "transformed", {"train": first.records()})
    if expected:
        assert ClassSummary.load(execute(rewritten, tmp_path, channel=wired).pattern()).counts == expected
    else:
        with pytest.raises(BalanceError, match="a sample of 10 of 105 records"):
            execute(rewritten, tmp_path, channel=wired)


def in_a_sub_pipeline(steps, examples, previous=None, **arguments):
    """Adds a pipeline that holds one balancer, and returns the balancer and the pipeline's output."""
    inputs = PipelineInputs({"examples": examples} | ({"previous": previous} if previous else {}))
    balancer = ClassBalancer(inputs["examples"], "label", previous=inputs.inputs.get("previous"), **arguments)
    outputs = {"examples": balancer.outputs["balanced_examples"]}
    steps.nodes.append(tfx.dsl.Pipeline("inner", components=[balancer], inputs=inputs, outputs=outputs))
    return balancer, steps.nodes[-1].outputs["examples"]


def test_a_sub_pipeline_s_input_is_followed_to_its_source(steps, tmp_path):
    balancer, examples = in_a_sub_pipeline(steps, steps.transform(cut := steps.cut(**THINNED)))
    steps.evaluate(steps.train(examples), cut)
    assert len(compiler.Compiler().compile(pipeline(steps.nodes, tmp_path)).nodes) == len(steps.nodes)
    assert balancer.exec_properties["weight_key"] == "sample_weight"


def test_a_cut_in_a_sub_pipeline_is_checked_too(steps, tmp_path):
    steps.evaluate(steps.train(in_a_sub_pipeline(steps, steps.raw, fold=(0, 3))[1]), steps.raw)
    with pytest.raises(BalanceError, match="without passing that cut"):
        compiler.Compiler().compile(pipeline(steps.nodes, tmp_path))


def test_previous_splits_outside_the_balancer_s_sub_pipeline_is_refused(steps):
    with pytest.raises(BalanceError, match="same sub-pipeline"):
        in_a_sub_pipeline(steps, steps.raw, ClassBalancer.previous_splits().outputs["examples"], fold=(0, 3))
