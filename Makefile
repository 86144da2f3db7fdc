PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet -c constraints.txt

.PHONY: demo test bench

demo: $(VENV)/.runtime
	$(BIN)/surestep demo

test: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

bench: $(VENV)/.development
	$(BIN)/python -m benchmarks

$(VENV)/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

# timm's dependencies would replace torch, and only its optimizer module is loaded.
$(VENV)/.development: $(VENV)/.runtime requirements-dev.txt
	$(PIP) -e ".[accelerate,plot]" -r requirements-dev.txt
	$(PIP) --no-deps timm
	touch $@
