PYTHON ?= python3
BIN := .venv/bin
PEERS := .tools/uv/bin/uv pip install --quiet --python .venv --no-deps --target

.PHONY: setup core demo daily taxi long-tail lint
.PHONY: test test-core test-tfx-1.21 test-torch test-keras test-object-stores test-cluster test-prism test-windows
.PHONY: bench bench-tables bench-sampler bench-loaders bench-multi-label bench-object-stores
.PHONY: bench-scale bench-ids bench-cut bench-thresholds constraints

setup:
	@$(PYTHON) scripts/environment.py

core:
	@$(PYTHON) scripts/environment.py core

demo: setup
	@$(BIN)/python -m pipelines.shuttle.pipeline

daily: setup
	@$(BIN)/python -m pipelines.daily.scheduler $(ARGS)

taxi: setup
	@$(BIN)/python -m pipelines.taxi.pipeline $(ARGS)

long-tail: setup
	@$(BIN)/python -m experiments.long_tail $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint test-core
	$(BIN)/pytest -n 2 --dist loadfile

test-core:
	@$(PYTHON) scripts/environment.py core-test
	.tools/core/bin/pytest --core -n 2 --dist loadfile

test-tfx-1.21: setup
	bash scripts/test_tfx_1_21.sh

test-torch test-keras test-cluster test-prism test-windows: test-%: setup
	bash scripts/test_$*.sh

test-object-stores: setup
	$(BIN)/pytest -m object_store

bench: setup
	$(BIN)/python -m benchmarks.run $(or $(ARGS),reading memory writing)

bench-tables: setup
	$(PEERS) .tools/duckdb duckdb==1.5.6
	PYTHONPATH=.tools/duckdb $(BIN)/python -m benchmarks.run $(or $(ARGS),tables frames)

bench-sampler: setup
	$(PEERS) .tools/peer tfx-addons==0.6.0
	PYTHONPATH=.tools/peer $(BIN)/python -m benchmarks.run sampler

bench-loaders: setup
	bash scripts/bench_loaders.sh

bench-multi-label: setup
	$(PEERS) .tools/splitters iterative-stratification==0.1.9 scikit-multilearn==0.2.0
	PYTHONPATH=.tools/splitters $(BIN)/python -m benchmarks.multi_label $(ARGS)

bench-object-stores: setup
	$(BIN)/python -m benchmarks.object_stores $(ARGS)

bench-scale: setup
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-ids: setup
	$(BIN)/python -m benchmarks.ids $(ARGS)

bench-cut: setup
	$(BIN)/python -m benchmarks.cut $(ARGS)

bench-thresholds: setup
	$(PEERS) .tools/mapie mapie==1.6.0
	PYTHONPATH=.tools/mapie $(BIN)/python -m experiments.after_training mapie $(ARGS)

COMPILE := .tools/uv/bin/uv pip compile pyproject.toml --quiet --no-header --no-annotate --python-version 3.10 --extra dev

constraints:
	$(COMPILE) --extra tfx116 --output-file constraints/tfx-1.16.txt
	$(COMPILE) --extra tfx121 --universal --output-file constraints/tfx-1.21.txt
