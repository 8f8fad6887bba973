PYTHON ?= python3
# The demo's environment has no torch; the tests' has everything.
DEMO := .venv-demo
OLDEST := .venv-oldest
VENV ?= .venv

# Packages are installed uncompiled, so let Python keep the bytecode of what the tests import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-frameworks test-oldest lint

demo: $(DEMO)/.installed
	$(DEMO)/bin/traincast run four-cnns -o out/four-cnns

test: $(VENV)/.installed
	PATH="$(abspath $(VENV))/bin:$$PATH" $(VENV)/bin/pytest -q -n 2 --dist loadfile -m "not frameworks"

# The slow checks against real software: PyTorch and its trainers, SimGrid, pip and the testbed.
test-frameworks: $(VENV)/.installed
	PATH="$(abspath $(VENV))/bin:$$PATH" $(VENV)/bin/pytest -q -n 2 --dist loadfile -m frameworks

# Every command once, on the lowest version that pyproject.toml allows of each dependency.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -q -p no:cacheprovider tests/end_to_end/test_every_command.py

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(DEMO)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install -q -e .
	touch $@

$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml > $(OLDEST)/oldest.txt
	$(OLDEST)/bin/pip install -q --no-compile -c $(OLDEST)/oldest.txt -e . pytest hypothesis
	touch $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q --no-compile -e ".[dev]"
	touch $@
