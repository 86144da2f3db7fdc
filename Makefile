PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet -c constraints.txt

.PHONY: demo test bench gpu-check

demo: $(VENV)/.runtime
	$(BIN)/surestep demo

test: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

bench: $(VENV)/.development
	$(BIN)/python -m benchmarks

# Installs nothing: it uses the torch, Triton, Numba and pytest of the Python at hand.
gpu-check: GPU_PYTHON = env -u SURESTEP_BACKEND -u TRITON_INTERPRET PYTHONPATH="$(CURDIR)/src:$$PYTHONPATH" $(PYTHON)
gpu-check:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('This torch sees no CUDA GPU. Name another Python: make gpu-check PYTHON=...')"
	$(GPU_PYTHON) -m pytest -q -rs -m cuda --cuda-files tests; tests=$$?; $(GPU_PYTHON) -m benchmarks.gpu && exit $$tests

$(VENV)/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

# timm's dependencies would replace torch, and only its optimizer module is loaded.
$(VENV)/.development: $(VENV)/.runtime requirements-dev.txt
	$(PIP) -e ".[accelerate,plot]" -r requirements-dev.txt
	$(PIP) --no-deps timm
	touch $@
