PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The oldest and the newest torch that pyproject.toml admits. Each gets an environment of several GB.
TORCH_VERSIONS ?= 2.11 2.14
TORCH_VENV ?= .venv-torch
on_each_torch = failed=; for version in $(TORCH_VERSIONS); do \
		echo "== torch $$version"; python="$(TORCH_VENV)$$version/bin/python"; \
		{ [ -x "$$python" ] || $(PYTHON) -m venv "$(TORCH_VENV)$$version"; } \
		&& "$$python" -m pip install --quiet "torch==$$version.*" '.[dev]' \
		&& "$$python" $(1) || failed="$$failed $$version"; \
	done; [ -z "$$failed" ] || { echo "failed on torch$$failed"; exit 1; }

.PHONY: demo test simulate soak test-versions test-nccl test-trainer test-titan test-signatures lint wheel bench

demo: $(VENV)/.runtime
	$(BIN)/ftrt demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal

simulate: $(VENV)/.dev
	$(BIN)/python -m tests.simulator --schedules 1000000 --jobs $$(nproc) $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

test-versions:
	@$(call on_each_torch,-m pytest -n 2 --dist worksteal $(ARGS))

test-nccl:
	@$(call on_each_torch,-m tests.nccl_stub -n 2 $(ARGS))

# The oldest Transformers and Accelerate that pyproject.toml admits; `make test` has the newest.
test-trainer: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/oldest \
		transformers==5.19.0 accelerate==1.12.0
	PYTHONPATH=$(abspath $(VENV))/oldest $(BIN)/pytest tests/integrations/transformers

test-titan: $(VENV)/.dev .clients/torchtitan
	PYTHONPATH=$(abspath .clients/torchtitan) $(BIN)/python -m tests.clients.titan $(ARGS)

test-signatures: $(VENV)/.dev .clients/torchft
	$(BIN)/python -m tests.clients.signatures .clients/torchft

# Each in a folder of its own, with only what the environment lacks.
.clients/torchtitan: | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ torchtitan==0.3.0 \
		torchdata==0.11.0 torch_checkpointing==0.1.1 spmd_types==0.2.3 einops==0.8.2 \
		tyro==1.0.17 docstring_parser==0.18.0 typeguard==4.7.0 tensorboard==2.22.0 absl-py==2.5.1

.clients/torchft: | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ torchft==0.2.0

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(VENV)/.dev
	rm -rf dist
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	$(BIN)/python .ci/check_install.py dist/*.whl "git+file://$(CURDIR)"

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.runtime
