PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow lint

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
