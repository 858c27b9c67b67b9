# Each target sets up what it needs in .venv, from a bare Python 3.11 or later.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: chat test test-all lint

chat: .venv/has-dunnock
	@$(BIN)/dunnock chat $(MODEL)

test: .venv/has-test
	$(BIN)/pytest -m "not heavy"

# The tests that `make test` leaves out. The first run compiles llama.cpp.
test-all: .venv/has-test .venv/has-oracles .venv/has-ray
	$(BIN)/pytest -m heavy

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-dunnock: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/has-%: pyproject.toml | $(BIN)/pip
	CMAKE_ARGS="-DLLAVA_BUILD=OFF" $(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
