PYTHON ?= python3
# The demo's environment has no torch; the tests' has everything.
DEMO := .venv-demo
OLDEST := .venv-oldest
VENV ?= .venv
LAUNCHERS := .venv-launchers
PYTHON_3_12 ?= python3.12
SCRATCH ?= .venv-scratch
OLD_TORCH ?= 2.4.1 2.6.0 2.9.1

# Packages are installed uncompiled, so let Python keep the bytecode of what the tests import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-launchers test-frameworks test-oldest test-old-torch test-torchtitan lint

demo: $(DEMO)/.installed
	$(DEMO)/bin/traincast run four-cnns -o out/four-cnns

test: $(VENV)/.installed
	PATH="$(abspath $(VENV))/bin:$$PATH" $(VENV)/bin/pytest -q -n 2 --dist loadfile -m "not frameworks"

# The slow checks against real software: PyTorch and its trainers, SimGrid, pip and the testbed.
test-frameworks: $(VENV)/.installed
	PATH="$(abspath $(VENV))/bin:$$PATH" $(VENV)/bin/pytest -q -n 2 --dist loadfile -m frameworks

# Seeded plans against Megatron's and torchtitan's own validators. CI leaves this out: it takes 8 GB and some minutes.
test-launchers: $(LAUNCHERS)/.installed
	$(LAUNCHERS)/bin/pytest -q -p no:cacheprovider tests/launch/against_validators.py

# Every command once, on the lowest version that pyproject.toml allows of each dependency.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -q -p no:cacheprovider tests/end_to_end/test_every_command.py tests/serve/test_server.py

# The tracer on earlier releases of torch. Each is a download of gigabytes, so CI leaves this out.
test-old-torch:
	set -e; for release in $(OLD_TORCH); do \
	  $(PYTHON) -m venv --clear $(SCRATCH); \
	  $(SCRATCH)/bin/pip install -q --no-compile -e . torch==$$release psutil pytest hypothesis; \
	  $(SCRATCH)/bin/pytest -q -p no:cacheprovider tests/tracers/test_findings.py tests/tracers/test_context_manager.py \
	    tests/tracers/test_ranks.py::test_ddp_with_torchrun_inside_the_command_is_stopped_on_request \
	    tests/tracers/test_fake_features.py::test_the_script_finds_the_gpu_that_was_asked_for \
	    $$(test $$release != 2.9.1 || echo tests/tracers/on_old_torch.py); \
	done; rm -r $(SCRATCH)

# Its dependencies clash with those of the other tests. Later releases need a later torch than 2.14.
test-torchtitan:
	$(PYTHON) -m venv --clear $(SCRATCH)
	$(SCRATCH)/bin/pip install -q --no-compile -e . torchtitan==0.3.0 "tokenizers<1" pytest hypothesis
	$(SCRATCH)/bin/pytest -q -p no:cacheprovider tests/tracers/on_torchtitan.py
	rm -r $(SCRATCH)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(DEMO)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install -q -e .
	touch $@

# torchtitan's newest release pins kernel libraries that its validators do not need.
$(LAUNCHERS)/.installed: pyproject.toml
	$(PYTHON_3_12) -m venv $(LAUNCHERS)
	$(LAUNCHERS)/bin/pip install -q --no-compile -e . pytest hypothesis megatron-core torchtitan
	$(LAUNCHERS)/bin/pip install -q --no-compile --no-deps --upgrade torchtitan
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
