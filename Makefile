PYTHON ?= python3
BIN := .venv/bin
PACKAGES := cli codec integrations node protocol sim
# uv, unlike pip, can override the pin of a dependency: see overrides.txt.
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --override overrides.txt

.PHONY: install demo test lint check-wheel format clean

install: .venv/installed

demo: .venv/installed
	$(BIN)/pulsecast demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed-dev .links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(PACKAGES:%=-p pulsecast.%)
	PYTHONPATH=.links $(BIN)/lint-imports

# As a user would have it: built, installed elsewhere without torch, and run outside the checkout.
check-wheel: $(BIN)/uv
	rm -rf build dist
	$(BIN)/uv build --quiet --wheel --python $(BIN)/python
	set -e; here=$$(pwd); away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; cd "$$away"; \
	"$$here/$(BIN)/uv" venv --quiet --python "$$here/$(BIN)/python"; \
	"$$here/$(BIN)/uv" pip install --quiet --python .venv --override "$$here/overrides.txt" "$$here"/dist/*.whl; \
	.venv/bin/pulsecast sim paper-figure-1 >/dev/null; .venv/bin/pulsecast demo --steps 2

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

clean:
	rm -rf .venv .links build dist *.egg-info

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pulsecast needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: pyproject.toml overrides.txt | $(BIN)/uv
	$(INSTALL) --compile-bytecode --editable .
	touch $@

# The tests load real models. pip installs torch because it honours a machine's own wheel folders.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet torch==2.13.0
	$(INSTALL) --editable '.[dev]'
	touch $@

# mypy, import-linter and editors find `pulsecast.codec` and the rest through these links.
.links: Makefile
	rm -rf .links
	mkdir -p .links/pulsecast
	for package in $(PACKAGES); do ln -s ../../$$package .links/pulsecast/$$package; done
