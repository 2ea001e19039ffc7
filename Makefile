PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint gpu

setup: .venv/ready

.venv/ready: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/python tools/train.py --exp experiments/ppfs_full.py

# The tests are small, so two processes of one thread are much faster than one of two.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: setup
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python tools/benchmark.py --exp experiments/ppfs_full.py
	$(BIN)/python tools/benchmark.py --exp experiments/rtdetr_r18.py
	$(BIN)/python tools/benchmark.py --exp experiments/ffmde_full.py
