"""What the example pipelines share: a folder for each run, and a local runner that names each stage."""

import argparse
import contextlib
import json
import logging
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipelines import quiet

BEAM_ARGS = [
    # Stays in this process. Newer DirectRunners would first download Prism.
    "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner",
    # Without an image, TFX copies itself into the temporary folder for every Beam component.
    "--sdk_container_image=unused",
]


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument(
        "--output", type=Path, default=Path("build") / name, help="gets a new folder for each run"
    )
    return made


@contextlib.contextmanager
def new_run(output: Path) -> Iterator[Path]:
    """Yields a new folder under `output`, and sends the frameworks' messages to `log.txt` in it."""
    output.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=output)).resolve()
    print(f"Writing to {root}", flush=True)
    with quiet.log_to(root / "log.txt"):
        yield root


class _Stages(logging.Handler):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._terminal, self._count, self._started = sys.stdout, count, 0

    def emit(self, record: logging.LogRecord) -> None:
        if match := re.fullmatch(r"Component (.*) is running\.", record.getMessage()):
            self._started += 1
            print(f"[{self._started}/{self._count}] {match[1]}", file=self._terminal, flush=True)


def run(components: Sequence[Any], root: Path, run_id: str | None = None) -> None:
    """Runs under one root share their metadata. A run whose id has been used goes on where that one stopped."""
    from absl import logging as absl_logging
    from tfx import v1 as tfx
    from tfx.dsl.compiler import constants
    from tfx.orchestration.portable import runtime_parameter_utils

    pipeline = tfx.dsl.Pipeline(
        pipeline_name="example",
        pipeline_root=str(root),
        components=list(components),
        metadata_connection_config=tfx.orchestration.metadata.sqlite_metadata_connection_config(
            f"{root}/metadata.db"
        ),
        beam_pipeline_args=list(BEAM_ARGS),
    )

    class Runner(tfx.orchestration.LocalDagRunner):
        def run_with_ir(self, pipeline: Any, run_options: Any = None) -> None:
            # LocalDagRunner would name the run by the time of day.
            if run_id:
                given = {constants.PIPELINE_RUN_ID_PARAMETER_NAME: run_id}
                runtime_parameter_utils.substitute_runtime_parameter(pipeline, given)
            super().run_with_ir(pipeline, run_options)

    stages = _Stages(len(components))
    absl_logging.set_verbosity(absl_logging.INFO)
    absl_logging.get_absl_logger().addHandler(stages)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            Runner().run(pipeline)
    finally:
        absl_logging.get_absl_logger().removeHandler(stages)


def outputs_of(root: Path, component: str, name: str) -> list[Path]:
    """The folders of a component's output, one for each run, oldest first."""
    return sorted((root / component / name).iterdir(), key=lambda folder: int(folder.name))


def output_of(root: Path, component: str, name: str) -> Path:
    """The folder of a component's output, in the latest run."""
    return outputs_of(root, component, name)[-1]


def metrics_of(root: Path) -> dict[tuple[str, str], dict[str, float]]:
    """The latest Evaluator's metrics, by slice ("all" or a feature's value) and model ("candidate" or "baseline")."""
    import tensorflow_model_analysis as tfma

    found: dict[tuple[str, str], dict[str, float]] = {}
    for each in tfma.load_metrics(str(output_of(root, "Evaluator", "evaluation"))):
        name = "".join(key.bytes_value.decode() for key in each.slice_key.single_slice_keys) or "all"
        for metric in each.metric_keys_and_values:
            if not metric.key.is_diff:
                of_model = found.setdefault((name, metric.key.model_name or "candidate"), {})
                of_model[metric.key.name] = metric.value.double_value.value
    return found


def scores_of(root: Path, trainer: str = "Trainer") -> Any:
    """What a Trainer module left in `scores.json` of its `model_run`."""
    return json.loads((output_of(root, trainer, "model_run") / "scores.json").read_text())
