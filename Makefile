PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint test-tfx-1.21 test-flink test-prism test-s3 bench long-tail constraints

setup:
	@$(PYTHON) scripts/environment.py

demo: setup
	@$(BIN)/python -m pipelines.shuttle.pipeline

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

test-tfx-1.21: setup
	bash scripts/test_tfx_1_21.sh

test-flink test-prism: test-%: setup
	bash scripts/test_portable_runner.sh $*

test-s3: setup
	bash scripts/test_s3.sh

bench: setup
	.tools/uv/bin/uv pip install --quiet --python .venv --no-deps --target .tools/peer tfx-addons==0.6.0
	PYTHONPATH=.tools/peer $(BIN)/python -m benchmarks.run

long-tail: setup
	@$(BIN)/python -m pipelines.long_tail.pipeline $(ARGS)

COMPILE := .tools/uv/bin/uv pip compile pyproject.toml --quiet --no-header --no-annotate --python-version 3.10 --extra dev

constraints:
	$(COMPILE) --extra tfx116 --output-file constraints/tfx-1.16.txt
	$(COMPILE) --extra tfx121 --universal --output-file constraints/tfx-1.21.txt
