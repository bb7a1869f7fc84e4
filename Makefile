PYTHON ?= python3
VENV ?= .venv
TEST_WORKERS ?= 2
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: help demo test pytest quick lint bench crd lock

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile

demo: $(VENV)/.installed-examples ## Train an example on four local workers in two emulated racks, beside plain DDP
	$(VENV)/bin/rackline run workloads/examples/char-lm.yaml --nodes workloads/examples/nodes.yaml \
	  --emulate-links --baseline-steps 12 -- python workloads/examples/char_lm.py --steps 40

# Lint uses one core, so it runs beside the tests.
test: $(VENV)/.installed-dev ## Lint, and run every tier of tests
	@$(MAKE) --no-print-directory --jobs=2 --keep-going lint pytest

pytest: $(VENV)/.installed-dev
	$(VENV)/bin/pytest -n $(TEST_WORKERS) --dist loadgroup --no-loadscope-reorder --durations 25

quick: $(VENV)/.installed-dev ## Run the unit tests that start no training process or browser
	$(VENV)/bin/pytest tests/unit -m "not slow"

lint: $(VENV)/.installed-dev ## Check style, types and layers
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.installed-bench ## Run the benchmarks and write docs/performance.md (needs root; ONLY=names)
	$(VENV)/bin/python -m benchmarks $(ONLY)

crd: $(VENV)/.installed-dev ## Write the chart's CRD from the models
	$(VENV)/bin/rackline crd > charts/rackline/files/crd.yaml
	$(VENV)/bin/python -m rackline.spec.update_policy > charts/rackline/files/update-policy.yaml

lock: | $(VENV)/bin/uv ## Pin the latest releases of the image's dependencies in requirements.lock
	$(VENV)/bin/uv pip compile --quiet --upgrade --no-annotate --custom-compile-command "make lock" \
	  --python $(VENV)/bin/python --python-platform linux --output-file requirements.lock pyproject.toml

$(VENV)/bin/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Rackline needs Python 3.15, but $(PYTHON) is %d.%d: run make with PYTHON=python3.15" % sys.version_info[:2])'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet uv

# The end-to-end tests mount site-packages read-only, so their pods cannot cache bytecode themselves.
# They import none of these files, which are half of the source.
UNCOMPILED_FILES := site-packages/(.*/tests/|transformers/models/|kubernetes/(aio/)?client/(api|models)/[a-z])
.PRECIOUS: $(VENV)/.installed-%
$(VENV)/.installed-%: pyproject.toml constraints.txt | $(VENV)/bin/uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python --constraint constraints.txt --editable ".[$*]"
	@# Packages may ship templates that do not compile. Nothing imports those, so errors are ignored.
	$(VENV)/bin/python -W ignore -m compileall -qq -j 0 -x '$(UNCOMPILED_FILES)' $(VENV)/lib || true
	@touch $@
