# Every target makes the virtual environment that it needs. PYTHON may be 3.11, 3.12 or 3.13.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
CUDA := $(VENV)/cuda-compiler
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: demo test test-slow test-exhaustive test-install lint typecheck docs format benchmark benchmark-h100 install

demo: $(READY)
	$(BIN)/shoal-train --agent=ppo --env=gymnax:CartPole-v1 --steps=200_000 --seeds=4 \
		--sweep=learning_rate=3e-4,1e-3 --sweep=entropy_cost=0,0.01

test: $(READY)
	$(PYTEST) -m "not slow and not exhaustive"

test-slow: $(READY)
	$(PYTEST) -m "slow and not exhaustive"

# With XLA_FLAGS set, tests/conftest.py leaves the compiler as users have it.
test-exhaustive: $(READY) $(CUDA)
	XLA_FLAGS="$(XLA_FLAGS)" CUDA_COMPILER="$(abspath $(CUDA))" $(PYTEST) -m exhaustive

test-install:
	PIP_CONSTRAINT="$(CURDIR)/constraints.txt" $(PYTHON) .ci/install.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

typecheck: $(READY) .typing/shoal
	$(BIN)/mypy

docs: $(READY) .typing/shoal
	$(BIN)/mkdocs build

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

benchmark: $(READY)
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/overheads.py

benchmark-h100: $(CUDA)
	PYTHONPATH=$(CUDA) $(BIN)/python benchmarks/h100.py $(ARGS)

install: $(READY)

# Enough of CUDA to compile for a GPU, about 600 MB. It is kept off the path of everything else.
$(CUDA): $(READY)
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
		$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@ \
		jax-cuda12-plugin==$$version jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12 nvidia-cuda-runtime-cu12
	touch $@

$(READY): pyproject.toml setup.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' || \
		{ echo "Shoal needs Python 3.11 to 3.13. Name one, as in: make PYTHON=python3.12"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Tools that read the source cannot follow an editable install's hook, so they go through links.
.typing/shoal:
	mkdir -p $@
	for folder in blocks envs agents; do ln -s ../../$$folder $@/$$folder; done
