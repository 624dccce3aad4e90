# Each target first sets up $(VENV), with the newest Python found and CUDA and Triton if there is a GPU.
VENV ?= .venv
PYTHON := $(VENV)/bin/python
SETUP := pyproject.toml constraints.txt

.PHONY: demo test lint bench

demo: $(VENV)/.base
	$(PYTHON) -m pallas_attn

# Tests that need the GPU to themselves run afterwards. Status 5 means that none apply.
# With a pool of BLAS threads in every worker, the oracles would take minutes.
test: export OPENBLAS_NUM_THREADS = 1
test: $(VENV)/.dev
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not alone"
	if command -v nvidia-smi >/dev/null; then $(PYTHON) -m pytest -q -m alone || [ $$? = 5 ]; fi

lint: $(VENV)/.dev
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: $(VENV)/.dev
	$(PYTHON) -m bench

$(VENV)/.base: $(SETUP)
	python3 scripts/make_venv.py $(VENV)
	touch $@

$(VENV)/.dev: $(SETUP)
	python3 scripts/make_venv.py $(VENV) --extras dev
	touch $@ $(VENV)/.base
