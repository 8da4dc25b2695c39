MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
VENV ?= .venv
TRITONS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/inspan-tests

# Tools run as modules: one that came with the user's PyTorch has no script in $(VENV)/bin.
RUN := $(VENV)/bin/python
INSTALL_INPUTS := pyproject.toml scripts/environment.py scripts/torch_choice.py

.PHONY: help serve smoke test pytest lint test-gpu test-kernels

help:
	@echo "make serve      serve $(MODEL) (MODEL=... for another, ARGS=... for flags)"
	@echo "make smoke      serve one request from a wheel, with only what serving installs"
	@echo "make test       run the linters, the type checker and the tests (ARGS=... for pytest)"
	@echo "make pytest     run the tests alone"
	@echo "make lint       run the linters and the type checker alone"
	@echo "make test-gpu   run the tests that use the GPU"
	@echo "make test-kernels TRITON=3.9.0   compile every kernel for every card on that Triton"

serve: $(VENV)/installed-to-serve
	exec $(RUN) -m inspan serve "$(MODEL)" $(ARGS)

# From a wheel and in another folder, as a user has it. The diff finds any file that it lacks.
smoke: $(VENV)/installed-to-serve
	set -e; folder=$$(mktemp -d); trap 'rm -r "$$folder"' EXIT; \
	$(RUN) -m pip install --quiet --no-deps --no-compile --target "$$folder" .; \
	diff -rN -x __pycache__ src/inspan "$$folder/inspan"; \
	cd "$$folder"; PYTHONPATH="$$folder" "$(abspath $(RUN))" "$(CURDIR)/benchmarks/smoke.py"

test: $(VENV)/installed-to-test
	@$(MAKE) --no-print-directory --jobs=2 --keep-going lint pytest

# Hundreds of processes start, and each would compile Inspan again where bytecode is turned off.
pytest: $(VENV)/installed-to-test
	PYTHONDONTWRITEBYTECODE= $(RUN) -m pytest -n auto --dist loadfile $(ARGS)

lint: $(VENV)/installed-to-test
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy src
	$(RUN) -c "from importlinter.cli import lint_imports_command as lint_imports; lint_imports()"

test-gpu: $(VENV)/installed-to-test
	PYTHONDONTWRITEBYTECODE= $(RUN) scripts/run_gpu_tests.py $(ARGS)

# Triton's passes spend much of their time in malloc, unless it keeps more of what they free.
test-kernels: $(VENV)/installed-to-test $(if $(TRITON),$(TRITONS)/triton-$(TRITON))
	GLIBC_TUNABLES=glibc.malloc.tcache_count=60000:glibc.malloc.mxfast=0 \
	TRITON_INTERPRET=0 PYTHONDONTWRITEBYTECODE= PYTHONPATH="$(TRITONS)/triton-$(TRITON):src" \
	$(RUN) -m tests.kernels.cross_compile $(ARGS)

# Beside the environment, whose own Triton stays. The rename leaves no half of one.
$(TRITONS)/triton-%: | $(VENV)/installed-to-serve
	$(RUN) -m pip install --quiet --no-deps --no-compile --upgrade --target $@.part triton==$*
	mv $@.part $@

$(VENV)/installed-to-serve: $(INSTALL_INPUTS)
	$(PYTHON) scripts/environment.py $(VENV)
	@touch $@

# The drafters' makers pin other releases of transformers, so their packages come alone.
# Where pip has none for this Python, the tests that compare with them skip.
$(VENV)/installed-to-test: $(INSTALL_INPUTS)
	$(PYTHON) scripts/environment.py $(VENV) --tests
	-$(RUN) -m pip install --quiet --no-deps dflash==0.1.0 speculators==0.9.0 hs-connectors==0.9.0
	@touch $@ $(VENV)/installed-to-serve
