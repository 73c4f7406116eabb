# Each target sets up the virtual environment it needs, and again when pyproject.toml changes.
PYTHON ?= python3
TEST_PROCESSES ?= 2
ARGS ?=
PIP_INSTALL = pip install --quiet --disable-pip-version-check

.PHONY: demo test lint bench chaos clean

demo: .venv-demo/installed
	.venv-demo/bin/ferryq demo $(ARGS)

# A file's tests stay in one process, so that they share its servers.
test: .venv/installed .venv/proton
	.venv/bin/pytest --numprocesses $(TEST_PROCESSES) --dist loadfile $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports

bench: .venv-bench/peers
	.venv-bench/bin/python -m benchmarks $(ARGS)

chaos: .venv/installed
	.venv/bin/python -m tests.chaos $(ARGS)

clean:
	rm -rf .venv .venv-demo .venv-bench

.venv-demo/installed: INSTALL = --editable .
.venv/installed: INSTALL = --editable '.[dev]'
.venv-bench/installed: INSTALL = --editable '.[postgres,dashboard,django,sqlalchemy]'

.venv/installed .venv-demo/installed .venv-bench/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP_INSTALL) $(INSTALL)
	touch $@

# The Service Bus stand-in needs a compiler. Without one its tests skip, and say so.
.venv/proton: .venv/installed
	-$(@D)/bin/$(PIP_INSTALL) python-qpid-proton && touch $@

# One at a time: a peer that cannot be installed here is skipped, and the benchmarks say so.
.venv-bench/peers: benchmarks/requirements.txt .venv-bench/installed
	-grep '^[a-z]' $< | xargs -n 1 $(@D)/bin/$(PIP_INSTALL)
	touch $@
