PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow lint docs bench

demo: $(VENV)/.core
	$(BIN)/rlhub train pendulum-mixed --algo iql --out runs/demo --overwrite

test: $(VENV)/.oracles
	$(BIN)/python -m pytest -q -rs -n auto --maxprocesses 4 -m "not slow"

test-slow: $(VENV)/.oracles
	$(BIN)/python -m pytest -q -rs -n auto --maxprocesses 4 -m slow

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(SUITES)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs: $(VENV)/.%: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable ".[$*]"
	touch $@

# D4RL's reader is an oracle for the tests, and needs none of the simulators that the package asks for.
$(VENV)/.oracles: $(VENV)/.test
	$(INSTALL) --no-deps d4rl
	touch $@

# d3rlpy pins an old Gymnasium, which the parts that are timed do not need.
$(VENV)/.bench: $(VENV)/.test
	$(INSTALL) cpprb colorama dataclasses-json gym jax scikit-learn structlog
	$(INSTALL) --no-deps d3rlpy
	touch $@
