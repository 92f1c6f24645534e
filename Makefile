PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
export FASTLR_PECOS_PYTHON ?= $(abspath $(VENV))/pecos/bin/python

.PHONY: run test lint check-kernels check-arm check-windows fuzz data bench bench-quick bench-tune bench-compare clean

run: $(VENV)/.has-package
	$(BIN)/fastlr demo

test: $(VENV)/.has-test
	$(PYTEST)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# An index error inside prange is lost, so bounds are checked on one thread.
CHECKED := NUMBA_BOUNDSCHECK=1 NUMBA_NUM_THREADS=1

check-kernels: $(VENV)/.has-test
	NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES= NUMBA_OPT=1 $(CHECKED) $(PYTEST) tests/kernels

check-arm check-windows: check-%: $(VENV)/.has-test
	tests/emulate.sh $* $(VENV) $(ONLY)

fuzz: $(VENV)/.has-test
	$(CHECKED) HYPOTHESIS_PROFILE=long $(BIN)/pytest -q -n auto tests/kernels/*_fuzz.py

data: $(VENV)/.has-test
	$(BIN)/python bench/data_folder.py "$(or $(FASTLR_DATA),$(error set FASTLR_DATA to the folder to build))" $(ONLY)

bench: $(VENV)/.has-bench $(VENV)/.has-pecos
	$(BIN)/python bench/convergence.py
	$(BIN)/pytest -q bench --benchmark-autosave --benchmark-quiet $(ONLY)

# The headline ratios, on the smaller workloads. A peer that takes over 3 s runs once.
bench-quick: $(VENV)/.has-bench
	FASTLR_BENCH_SLOW_SECONDS=3 FASTLR_BENCH_SLOW_ROUNDS=1 \
		$(BIN)/pytest -q bench -m quick --benchmark-quiet $(ONLY)

bench-tune: $(VENV)/.has-bench
	$(BIN)/python bench/tuning.py

bench-compare: $(VENV)/.has-bench $(VENV)/.has-pecos
	$(BIN)/pytest -q bench --benchmark-compare --benchmark-compare-fail=min:20% $(ONLY)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

# A peer that does not install is skipped by name when the benchmarks run.
$(VENV)/.has-bench: $(VENV)/.has-test
	$(BIN)/pip install -q -e ".[bench]" || for package in pytest-benchmark fasttext-numpy2 \
		liblinear-official omikuji snapml vowpalwabbit; do $(BIN)/pip install -q $$package || true; done
	touch $@

# PECOS needs NumPy 1, and lists deep-learning packages that its linear model does not use.
$(VENV)/.has-pecos: | $(BIN)/pip
	$(PYTHON) -m venv $(VENV)/pecos
	$(VENV)/pecos/bin/pip install -q "numpy<2" "scipy<1.14" scikit-learn && \
		$(VENV)/pecos/bin/pip install -q --no-deps libpecos || true
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

clean:
	rm -rf $(VENV) build *.egg-info
