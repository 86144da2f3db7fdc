PYTHON ?= python3
# `make test TORCH=2.11.0` tests on another torch, in an environment of its own, with the Triton that it ships with.
TORCH ?=
VENV ?= .venv$(if $(TORCH),-$(TORCH))
BIN := $(VENV)/bin
PINS := $(if $(TORCH),"torch==$(TORCH)",-c constraints-torch.txt)
PIP := $(BIN)/python -m pip install --quiet -c constraints.txt $(PINS)

.PHONY: demo test bench gpu-check

demo: $(VENV)/.runtime
	$(BIN)/surestep demo

# Each of the two workers gets one core, and idle threads must not spin. The tests' many processes share bytecode,
# and a setting of the garbage collector.
test: TEST_ENV = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= PYTHONPATH="$(CURDIR)/tests/support/startup"
test: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(if $(TORCH),,$(BIN)/mypy)
	$(BIN)/python -m tests.simulator.build
	$(TEST_ENV) $(BIN)/pytest -q --numprocesses=2 --dist=loadgroup

bench: $(VENV)/.development
	$(BIN)/python -m benchmarks

# Installs nothing: it uses the torch, Triton, Numba and pytest of the Python at hand.
gpu-check: GPU_PYTHON = env -u SURESTEP_BACKEND -u TRITON_INTERPRET PYTHONPATH="$(CURDIR)/src:$$PYTHONPATH" $(PYTHON)
gpu-check:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('This torch sees no CUDA GPU. Name another Python: make gpu-check PYTHON=...')"
	$(GPU_PYTHON) -m pytest -q -rs -m cuda --cuda-files tests; tests=$$?; $(GPU_PYTHON) -m benchmarks.gpu && exit $$tests

$(VENV)/.runtime: pyproject.toml constraints.txt constraints-torch.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

# timm's dependencies would replace torch, and only its optimizer module is loaded.
$(VENV)/.development: $(VENV)/.runtime requirements-dev.txt
	$(PIP) -e ".[accelerate,plot]" -r requirements-dev.txt
	$(PIP) --no-deps timm
	touch $@
