PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-slow test-lowest lint train bench findings

install: $(VENV)/installed

# Without a GPU, try for torch's CPU build first: from pip's own sources, then from PyTorch's index through uv.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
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

# The same tests in a second environment, with each dependency at the lowest version that pyproject.toml allows.
LOWEST = import re, tomllib; needs = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]; \
	print(*(re.sub(r">=([\d.]+).*", r"==\1", need) for need in needs), sep="\n")
test-lowest:
	$(MAKE) install VENV=.venv-lowest
	$(PYTHON) -c '$(LOWEST)' | .venv-lowest/bin/pip install -q -r /dev/stdin
	$(MAKE) test VENV=.venv-lowest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Stage 2 on one node, with a vLLM server on its own GPUs.
CONFIG ?= configs/rl/paper.yaml
ACCELERATE ?= configs/accelerate/ddp.yaml
SERVER_GPUS ?= 0,1
TRAIN_GPUS ?= 2,3

$(BIN)/vllm: | $(VENV)/installed
	$(BIN)/pip install -q -e ".[vllm,deepspeed]"

train: $(BIN)/vllm
	PATH="$(CURDIR)/$(BIN):$$PATH" exec thinkless launch --config $(CONFIG) --accelerate_config $(ACCELERATE) \
		--server_gpus $(SERVER_GPUS) --train_gpus $(TRAIN_GPUS) $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.step
	$(BIN)/python -m benchmarks.time_to_reward

findings: install
	$(BIN)/python -m benchmarks.findings
