PYTHON ?= python3
VENV ?= .venv
LEROBOT ?= .lerobot
REAL_LEROBOT = tests/sharing/test_real_lerobot.py
BIN = $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow test-lerobot lint docs bench lerobot

demo: $(VENV)/.core
	$(BIN)/rlhub train pendulum-mixed --algo iql --out runs/demo --overwrite

test: $(VENV)/.oracles
	$(BIN)/python -m pytest -q -rs -n auto --maxprocesses 4 -m "not slow"

test-slow: $(VENV)/.oracles
	$(BIN)/python -m pytest -q -rs -n auto --maxprocesses 4 -m slow --ignore $(REAL_LEROBOT)

test-lerobot: $(VENV)/.test $(LEROBOT)/.installed
	RLHUB_LEROBOT_PYTHON=$(abspath $(LEROBOT))/bin/python $(BIN)/python -m pytest -q -rs $(REAL_LEROBOT)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(SUITES)

lerobot: $(LEROBOT)/.installed

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs: $(VENV)/.%: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable ".[$*]"
	touch $@

# D4RL's reader is an oracle for the tests, and needs none of the simulators that the package asks for.
# SCOPE-RL's estimators are another, and need none of its trainers.
$(VENV)/.oracles: $(VENV)/.test
	$(INSTALL) --no-deps d4rl scope-rl
	touch $@

# d3rlpy pins an old Gymnasium, which the parts that are timed do not need.
$(VENV)/.bench: $(VENV)/.oracles
	$(INSTALL) cpprb colorama dataclasses-json gym jax structlog
	$(INSTALL) --no-deps d3rlpy
	touch $@

# lerobot needs Python 3.12, and its torchcodec needs FFmpeg. Later wheels of torchcodec load only beside CUDA's torch.
$(LEROBOT)/.installed:
	micromamba create --quiet --yes --prefix $(abspath $(LEROBOT)) --override-channels --channel conda-forge \
		python=3.12 pip "pytorch=2.13.0=cpu*" torchvision=0.28 ffmpeg=8
	$(LEROBOT)/bin/python -m pip install --quiet "lerobot[lancedb-convert]==0.7.1" lerobot-lancedb==0.3.1 \
		lancedb==0.42.1 torchcodec==0.13.0 av==15.1.0 datasets==5.2.0 pandas==3.1.2 pyarrow==27.0.0
	touch $@
