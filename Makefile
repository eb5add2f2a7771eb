PYTHON ?= python3
INSTALL_PACKAGES ?= scripts/install-packages
BIN := .venv/bin
# Two labs on two cores would both miss their timeouts.
LAB_LOCK := flock --close build/lab.lock
# tests/integration/test_install.py runs the demo.
SCENARIOS ?= $(filter-out %/demo.toml,$(wildcard examples/scenarios/*.toml tests/scenarios/*.toml))

.PHONY: deb demo test test-hardware scenarios check setup test-setup agent
# Set-up has to end before what follows it starts.
.NOTPARALLEL:

demo: setup
	$(BIN)/rtpart lab run examples/scenarios/demo.toml

deb: setup
	$(BIN)/python -m scripts.debian $(DEB_OPTIONS)

test: test-setup check
	$(MAKE) -C guest test
	$(BIN)/pytest -m slow -n 2 --dist loadfile
	$(LAB_LOCK) $(BIN)/pytest -m 'lab and not scenario'

# Every scenario runs, whichever of them fail.
scenarios: test-setup
	$(LAB_LOCK) sh -c '$(BIN)/rtpart lab run $(SCENARIOS); files=$$?; $(BIN)/pytest -m scenario --durations=15 && exit $$files'

# For a real box with no VM running. It changes caches, frequencies and idle states, and restores them.
test-hardware: setup
	$(if $(filter 0,$(shell id -u)),,sudo) $(BIN)/rtpart prove controls
	$(if $(filter 0,$(shell id -u)),,sudo) env RTPART_TEST_PORT='$(RTPART_TEST_PORT)' $(BIN)/pytest -rs -m hardware -p no:cacheprovider

check: .venv/.ready agent
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(MAKE) -C guest lint
	$(BIN)/pytest -n 2

setup:
	@PYTHON='$(PYTHON)' $(INSTALL_PACKAGES)
	@$(MAKE) --no-print-directory --silent .venv/.ready agent

test-setup: setup
	@PYTHON='$(PYTHON)' $(INSTALL_PACKAGES) --tests

agent:
	$(MAKE) -C guest

.venv/.ready: pyproject.toml
	@echo "installing rtpart and its Python dependencies in .venv" >&2
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[host,dev]'
	touch $@
