# Each target sets up what it needs in .venv, from a bare Python 3.11 or later.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
# The tests run in a process for each core, so NumPy and PyTorch get one thread each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
# The tests start many processes, which must not each compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chat test test-heavy test-all lint
.NOTPARALLEL:

chat: .venv/has-dunnock
	@$(BIN)/dunnock chat $(MODEL)

test: .venv/has-test
	$(PYTEST) -m "not heavy"

# The tests that `make test` leaves out. The first run compiles llama.cpp.
test-heavy: .venv/has-test,oracles,ray
	$(PYTEST) -m heavy

test-all: test test-heavy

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

# Most of these packages' modules are never imported, so Python compiles them only on first use.
.venv/has-%: pyproject.toml | $(BIN)/pip
	CMAKE_ARGS="-DLLAVA_BUILD=OFF" \
	SKBUILD_CMAKE_ARGS="-DCMAKE_PROJECT_INCLUDE=$(CURDIR)/.ci/llama-cpp.cmake" \
		$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	@touch $@
