PYTHON ?= python3
BIN := .venv/bin
# The fault runs start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-lowest lint docs simulate kills power-loss sigints chaos bench

run: .venv/.runtime
	$(BIN)/tercet serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n $$((2 * $$(getconf _NPROCESSORS_ONLN))) --maxprocesses 8 --dist worksteal -m 'not slow' $(ARGS)

# PostgreSQL, the browser, power loss, planted bugs, and trial runs of the benchmarks and the chaos harness.
test-slow: .venv/.dev
	$(BIN)/pytest -n $$(getconf _NPROCESSORS_ONLN) --maxprocesses 8 --dist worksteal --timeout 600 -m slow $(ARGS)

# Tercet's own requirements, extras too, are at their lowest. The tools that test it are current.
test-lowest: .venv/.dev
	$(BIN)/python tests/lowest.py > .venv/lowest.txt
	$(PYTHON) -m venv build/lowest
	build/lowest/bin/pip install --quiet --constraint .venv/lowest.txt --editable '.[dev]'
	build/lowest/bin/pytest -n auto --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tercet
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/python docs/build_site.py
	@echo "To read it: $(BIN)/python -m http.server --bind 127.0.0.1 --directory build/site"

simulate: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m simulation --first $(or $(FIRST),1) --runs $(or $(RUNS),10000) $(ARGS)

kills: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m crashes --kills $(or $(KILLS),200)

power-loss: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m power_loss --images $(or $(IMAGES),2000) $(ARGS)

sigints: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m crashes.signals --count $(or $(SIGINTS),500)

bench: .venv/.runtime
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m chaos --faults $(or $(FAULTS),100)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[docs]'
	touch $@ .venv/.runtime

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.runtime
