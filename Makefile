PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo tour test test-quick compiled system-packages lint test-long differential differential-versions differential-changes shadow fuzz soak reference constraints clean

demo: $(READY)
	$(BIN)/berth plan -f examples/demo/cluster.yaml -f examples/demo/shop.yaml

tour: $(READY)
	$(BIN)/python -m tests.tour

# The tests start Berth hundreds of times, and PYTHONDONTWRITEBYTECODE would have it compiled each time.
compiled: $(READY)
	$(BIN)/python -m compileall -q src tests

test: $(READY)
	$(MAKE) --no-print-directory -j2 lint system-packages compiled
	$(BIN)/pytest -q -n 4 --dist loadgroup --no-loadscope-reorder

test-quick: compiled
	$(BIN)/pytest -q -n auto -m 'not long and not control_plane'

# The tests need Chromium, curl and jq. As root on Debian, this installs them.
system-packages: $(READY)
	$(BIN)/python -m tests.support.system_packages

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

# conda-forge has no later Kubernetes than 1.34.
VERSIONS ?= 1.32.3 1.33.4 1.34.3
differential-versions: $(READY)
	failed=0; for version in $(VERSIONS); do \
		$(BIN)/python -m tests.differential --clusters $(CLUSTERS) --kubernetes-version $$version $(ARGS) || failed=1; \
	done; exit $$failed

CHANGES ?= 500
differential-changes: $(READY)
	$(BIN)/python -m tests.changes --changes $(CHANGES) $(ARGS)

PODS ?= 5000
shadow: $(READY)
	$(BIN)/python -m tests.scheduler.shadow.churn --pods $(PODS)

# The time is for each parser and each decision. `make fuzz ARGS=quantity` runs only one.
FUZZ_SECONDS ?= 30
fuzz: $(READY)
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS) $(ARGS)

MINUTES ?= 30
soak: $(READY)
	$(BIN)/python -m tests.soak --minutes $(MINUTES)

# `make bench-plan` runs benchmarks/plan.py, and so on.
bench-%: $(READY)
	$(BIN)/python -m benchmarks.$* $(ARGS)

# The first tool that works is used. A docker client whose engine is not running does not.
BUILDER ?= $(shell for tool in docker podman buildah; do $$tool info >/dev/null 2>&1 && echo $$tool && break; done)
WORKING_BUILDER = $(or $(BUILDER),$(error none of docker, podman and buildah works here: install or start one))
IMAGE ?= localhost/berth:dev
# In this mode buildah needs no OCI runtime, so it also works in CI containers and on hosts with hybrid cgroups.
export BUILDAH_ISOLATION ?= chroot

.PHONY: image image-check
image:
	$(if $(BASE),,$(error name a base image with Python 3.11 or later, as in: make image BASE=python:3.11-slim))
	$(WORKING_BUILDER) build $(BUILD_FLAGS) --build-arg BASE=$(BASE) --tag $(IMAGE) .

image-check: $(READY)
	$(BIN)/python -m tests.chart.image --builder $(WORKING_BUILDER) $(IMAGE)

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
