# Every target sets up what it needs in $(VENV), but for those of the GPU check.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test matrix lint benchmark soak mirror-soak gpu-wheels gpu-check
.PHONY: check-sweep resume-sweep interrupt-sweep optimizer-sweep slurm-check

demo: $(VENV)/.installed-demo
	$(BIN)/python recipes/demo/run.py $(ARGS)
	$(BIN)/python -m recipes.demo.bucket

# The tests start many interpreters, which may have been told to write no bytecode themselves.
test: $(VENV)/.installed-test build/speechbrain-0.5.16 build/speechbrain-1.0.3
	@$(BIN)/python -m compileall -q lowmem_ckpt benchmarks recipes tests
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder $(ARGS)

matrix: $(VENV)/.installed-matrix
	$(BIN)/python -m tests.versions.matrix $(ARGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.installed-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.installed
	$(BIN)/python -m benchmarks.soak $(ARGS)

mirror-soak: $(VENV)/.installed-demo
	$(BIN)/python -m benchmarks.buckets.soak $(ARGS)

check-sweep: $(VENV)/.installed-test
	$(BIN)/python -m pytest tests/check/sweep.py $(ARGS)

resume-sweep: $(VENV)/.installed-test
	WHOLE_SWEEP=1 $(BIN)/python -m pytest tests/brain/test_speechbrains_classes.py $(ARGS)

interrupt-sweep: $(VENV)/.installed-test
	$(BIN)/python -m tests.interrupts --new $(ARGS)

# It needs root, and Slurm's programs. See docs/slurm.md.
slurm-check: $(VENV)/.installed-test
	$(BIN)/python -m pytest tests/slurm/check.py $(ARGS)

# These two are large, and transformers would import them, so they stay out of $(VENV).
SWEEP_SITE := build/sweep-site

optimizer-sweep: $(VENV)/.installed-test
	@test -d $(SWEEP_SITE) || \
		$(BIN)/python -m pip install --quiet --no-deps --target $(SWEEP_SITE) bitsandbytes torchao
	PYTHONPATH=$(SWEEP_SITE) $(BIN)/python -m pytest --quiet tests/state/test_quantized.py
	PYTHONPATH=$(SWEEP_SITE) $(BIN)/python -m tests.state.optimizer_sweep $(ARGS)

# For a machine that has torch, a GPU and no network. See docs/gpu-check.md.
WHEELS ?= .wheels
GPU_PYTHON_VERSION ?= 3.12
GPU_PLATFORMS ?= manylinux_2_28_x86_64 manylinux2014_x86_64
GPU_SITE := build/gpu-site

gpu-wheels:
	rm -f $(WHEELS)/*.whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest $(WHEELS) \
		--python-version $(GPU_PYTHON_VERSION) $(addprefix --platform ,$(GPU_PLATFORMS)) \
		--requirement benchmarks/gpu-requirements.txt
	@du -sh $(WHEELS)

gpu-check:
	@test -d $(WHEELS) || { echo "No $(WHEELS): run make gpu-wheels where there is a network."; exit 1; }
	rm -rf $(GPU_SITE)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --find-links $(WHEELS) \
		--target $(GPU_SITE) --requirement benchmarks/gpu-requirements.txt
	PYTHONPATH="$(CURDIR):$(CURDIR)/$(GPU_SITE)$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m benchmarks.gpu_check $(ARGS)

build/speechbrain-%: | $(BIN)/pip
	rm -rf $@.part
	$(BIN)/python -m pip install --quiet --no-deps --target $@.part speechbrain==$*
	mv $@.part $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and \
		"Python 3.10 or later is needed. Name one, as in: make test PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@ $(VENV)/.installed
