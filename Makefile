PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo tour test lint test-long differential soak reference constraints clean

demo: $(READY)
	$(BIN)/berth plan -f examples/demo/cluster.yaml -f examples/demo/shop.yaml

tour: $(READY)
	$(BIN)/python -m examples.tour

# The tests start Berth hundreds of times, and PYTHONDONTWRITEBYTECODE would have it compiled each time.
test: lint
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -q -n 4 --dist loadgroup --no-loadscope-reorder

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-long: $(READY)
	$(BIN)/pytest -q -m long --timeout 0

CLUSTERS ?= 2000
differential: $(READY)
	$(BIN)/python -m tests.differential --clusters $(CLUSTERS)

MINUTES ?= 30
soak: $(READY)
	$(BIN)/python -m tests.soak --minutes $(MINUTES)

# `make bench-plan` runs benchmarks/plan.py, and so on.
bench-%: $(READY)
	$(BIN)/python -m benchmarks.$* $(ARGS)

reference: $(READY)
	$(BIN)/python -m tests.reference > docs/reference.md.new && mv docs/reference.md.new docs/reference.md

constraints: $(READY)
	$(BIN)/pip freeze --exclude-editable > constraints.txt

clean:
	rm -rf $(VENV) .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@
