# Each target first sets up .venv.
#   make bench ARGS="'cross_entropy/*' --rounds 3"    ARGS goes to the benchmark or to pytest
#   make test TORCH="torch --index-url URL"           makes a new .venv with that build of PyTorch, and its Triton
#   make test TRITON=3.8.0                            runs on that Triton, and leaves .venv's own in place
#   make test-fast                                    runs every kernel once
#   make test-targets                                 compiles every kernel for GPUs other than sm_90
#   make test-engines                                 trains with each engine's package; test-engine-deepspeed runs one
#   make gpu-report ARGS="--minutes 20"               validates and benchmarks this GPU into gpu-report/, or REPORT
#   make charts                                       rewrites the docs' tables and charts from perf/runs

PYTHON ?= python3
TORCH ?= torch
REPORT ?= gpu-report
VENV := .venv
RUN := $(VENV)/bin/python -m
READY := $(VENV)/installed

ifdef TRITON
test test-fast test-targets bench gpu-report: export PYTHONPATH := $(abspath $(VENV)/triton-$(TRITON))
$(READY): export PYTHONPATH :=
READY += $(VENV)/triton-$(TRITON)/installed
endif

.PHONY: test test-fast test-targets test-engines bench gpu-report lint charts

PYTEST := $(RUN) pytest -n auto --maxprocesses 8 --dist loadgroup --maxfail 10

test: $(READY)
	$(PYTEST) -m "not targets" $(ARGS)

test-fast: $(READY)
	$(PYTEST) -m fast $(ARGS)

test-targets: $(READY)
	$(PYTEST) -m targets tests/compile $(ARGS)

# verl supports neither the latest Python nor the latest transformers, so it runs on the oldest.
test-engines: test-engine-deepspeed test-engine-torchtitan test-engine-transformers test-engine-megatron
	PYENV_VERSION=3.12 PIP_CONSTRAINT=$(abspath .ci/oldest-versions.txt) \
		$(MAKE) test-engine-verl VENV=.venv-oldest PYTHON=python3.12

test-engine-%: $(READY) $(VENV)/engines/%/installed
	PYTHONPATH=$(abspath $(VENV)/engines/$*) $(RUN) pytest --maxfail 3 tests/engines/test_$*.py $(ARGS)

bench: $(READY)
	$(RUN) fusedloss.perf $(ARGS)

gpu-report: $(READY)
	$(RUN) fusedloss.perf report "$(REPORT)" $(ARGS)

charts: $(READY)
	$(RUN) fusedloss.perf publish $(ARGS)

lint: $(READY)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

$(VENV)/has-torch:
	$(PYTHON) -m venv $(VENV)
	$(RUN) pip install $(TORCH) numpy
	touch $@

# Those of all extras. PyTorch for ROCm brings a Triton under another name, which pip would overwrite with the usual one.
# pytorch-metric-learning would replace a PyTorch before 2.14.
define REQUIREMENTS
import importlib.metadata, importlib.util, torch
omitted = ["fusedloss"]
omitted += ["triton"] if importlib.util.find_spec("triton") else []
omitted += ["pytorch-metric-learning"] if torch.__version__ < "2.14" else []
for requirement in importlib.metadata.requires("fusedloss"):
    if not requirement.startswith(tuple(omitted)):
        print(requirement.partition("; extra")[0])
endef
export REQUIREMENTS

# Tests load only the losses of open_clip. Its dependencies would bring a torchvision with a PyTorch of its own.
$(VENV)/installed: pyproject.toml | $(VENV)/has-torch
	$(RUN) pip install --no-deps --editable .
	$(VENV)/bin/python -c "$$REQUIREMENTS" > $(VENV)/requirements.txt
	$(RUN) pip install -r $(VENV)/requirements.txt
	$(RUN) pip install --no-deps open_clip_torch
	touch $@

$(VENV)/triton-%/installed: | $(VENV)/has-torch
	$(RUN) pip install --no-deps --upgrade --target $(@D) triton==$*
	touch $@

# An engine is on the path of its own tests only, and without its dependencies, whose pins would downgrade .venv's.
.PRECIOUS: $(VENV)/engines/%/installed
$(VENV)/engines/%/installed: tests/engines/requirements/%.txt | $(VENV)/installed
	rm -rf $(@D) && mkdir -p $(@D)
	DS_BUILD_OPS=0 $(RUN) pip install --no-deps --target $(@D) -r $<
	touch $@
