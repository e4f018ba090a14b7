PYTHON ?= python3
IMAGE ?= rampgate:0.1.0
RELEASED_IMAGE ?= rampgate:e8052ea
# A program that starts a cluster of one node. With none, `test-cluster` uses kubectl's context.
NODE_CLUSTER ?= $(if $(KUBECONFIG),,$(wildcard ../shared/bin/node-cluster))
VENV := .venv
BIN := $(VENV)/bin
LOWEST := build/lowest
UV := $(BIN)/python -m uv --quiet
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# The tests start hundreds of processes, each of which would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-lowest test-cluster lint bench simulations manifests crds reference image released-image clean

demo: $(VENV)/.product  ## Three rollouts on this machine, in about a minute
	$(BIN)/rampgate demo

test: $(VENV)/.tools  ## The tests, against real servers that they fetch themselves
	$(BIN)/python -m tests.support.programs
	$(BIN)/pytest -n 4 --dist loadfile -q

test-slow: $(VENV)/.tools  ## Tests that need minutes or a large download
	$(BIN)/pytest -m slow

test-lowest: $(LOWEST)/.tools  ## The tests, or only TESTS, on the lowest versions that are allowed
	RAMPGATE_KUBERNETES=oldest $(LOWEST)/bin/pytest -n 4 --dist loadfile -q $(TESTS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.tools  ## Speed beside Traefik and nginx; it needs wrk and nginx, and a quiet machine
	for name in router system rollback large_bodies backfill store fleet pages scoring; do \
		$(BIN)/python -m benchmarks.$$name || exit; done

simulations: $(VENV)/.tools  ## The statistics' error rates, beside other tools' rules
	for name in statistics_targets late_failure heavy_tails strata interleaving bandit holdback; do \
		$(BIN)/python -m benchmarks.$$name || exit; done

manifests crds: $(VENV)/.tools  ## After a change to the chart, or to the resources' models
	$(BIN)/python -m tools.manifests

reference: $(VENV)/.product  ## After a change to the reasons
	$(BIN)/python -m rampgate.spec.reasons > docs/reasons.md

image:
	docker build -t $(IMAGE) .

released-image:  ## The first release, from which `test-cluster` upgrades
	git archive e8052ea | docker build -t $(RELEASED_IMAGE) -

test-cluster: $(VENV)/.tools  ## Releases under load on a cluster that runs pods, or only STEPS
	$(BIN)/python -m tests.support.programs helm
	$(if $(NODE_CLUSTER),tests/e2e/on_cluster/on_own_cluster.sh $(NODE_CLUSTER) $(IMAGE) $(RELEASED_IMAGE)) \
		$(BIN)/python -m tests.e2e.on_cluster --image $(IMAGE) --released-image $(RELEASED_IMAGE) $(STEPS)

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

$(VENV)/.tools: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[test,lint]'
	@touch $@ $(VENV)/.product

# The product's dependencies at their lower bounds, and then whichever test tools suit those.
$(LOWEST)/.tools: pyproject.toml $(VENV)/.tools
	$(UV) venv --clear --python $(BIN)/python $(LOWEST)
	$(UV) pip compile --python $(LOWEST) --resolution lowest-direct pyproject.toml > $(LOWEST)/constraints.txt
	$(UV) pip install --python $(LOWEST) --compile-bytecode --constraint $(LOWEST)/constraints.txt --editable '.[test]'
	@touch $@
