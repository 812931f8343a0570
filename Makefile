PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow lint train bench findings

install: .venv/installed

# Without a GPU, try for torch's CPU build first: from pip's own sources, then from PyTorch's index through uv.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	nvidia-smi >/dev/null 2>&1 || $(BIN)/pip show -q torch 2>/dev/null \
		|| $(BIN)/pip install -q torch==2.13.0+cpu 2>/dev/null \
		|| { $(BIN)/pip install -q uv && $(BIN)/uv pip install -q --python $(BIN)/python --torch-backend cpu torch; } \
		|| echo "No CPU build of torch was found; taking the default build."
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

demo: install
	$(BIN)/thinkless demo

test: install
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Stage 2 on one node, with a vLLM server on its own GPUs.
CONFIG ?= configs/rl/paper.yaml
ACCELERATE ?= configs/accelerate/ddp.yaml
SERVER_GPUS ?= 0,1
TRAIN_GPUS ?= 2,3

.venv/bin/vllm: | .venv/installed
	$(BIN)/pip install -q -e ".[vllm,deepspeed]"

train: .venv/bin/vllm
	PATH="$(CURDIR)/$(BIN):$$PATH" exec thinkless launch --config $(CONFIG) --accelerate_config $(ACCELERATE) \
		--server_gpus $(SERVER_GPUS) --train_gpus $(TRAIN_GPUS) $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.step
	$(BIN)/python -m benchmarks.time_to_reward

findings: install
	$(BIN)/python -m benchmarks.findings
