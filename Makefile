PYTHON ?= python3
REPOSITORY ?= dra-extender
IMAGE ?= $(REPOSITORY):$(shell sed -n 's/^version: &version //p' manifests/chart/Chart.yaml)
SECONDS ?= 240
SEED ?= 1
BIN := .venv/bin
READY := .venv/.ready
COMPILE := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate

# The tests start Python hundreds of times, and would compile our source each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-unit lint soak test-kind loadtest bench manifests image requirements clean

demo: $(READY)
	$(BIN)/dra-extender demo $(ARGS)

# Most tests wait on other processes, so more workers than cores still pay. Too many make calls time out.
test: $(READY)
	$(BIN)/pytest -q -n 6 --dist loadgroup $(ARGS)

test-unit: $(READY)
	$(BIN)/pytest -q -n 2 tests/unit $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(READY)
	SOAK_SECONDS=$(SECONDS) SOAK_SEED=$(SEED) $(BIN)/pytest -q -s tests/soak $(ARGS)

test-kind: $(READY)
	$(BIN)/pytest -q tests/kind $(ARGS)

loadtest: $(READY)
	$(BIN)/python -m loadtest.locust_run $(ARGS)

bench: $(READY)
	$(BIN)/python -m loadtest.bench $(ARGS)

manifests: $(READY)
	$(BIN)/python -m tests.support.chart

image:
	docker build --tag $(IMAGE) .

requirements:
	$(COMPILE) pyproject.toml -o requirements.txt
	$(COMPILE) --all-extras pyproject.toml -o requirements-dev.txt

clean:
	rm -rf .venv build

$(READY): requirements-dev.txt pyproject.toml manifests/chart/Chart.yaml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
