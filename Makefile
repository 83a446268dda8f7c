PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SOURCES := setup.py pyproject.toml $(shell find csrc -type f)

.PHONY: install demo test lint bench gpu-check

install: $(INSTALLED)

$(INSTALLED): $(SOURCES)
	@command -v $(CXX) >/dev/null || { echo "error: detlight needs a C++ compiler such as g++; install one, or name it in CXX"; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: detlight needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'torch>=2.11' torchvision 'setuptools>=77' wheel ninja
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[dev]'
	$(BIN)/python -m detlight.doctor
	touch $@

demo: $(INSTALLED)
	$(BIN)/python -m detlight.fit --config configs/demo.yaml --run_dir runs/demo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps openvino  # without its telemetry package
	for part in model runtimes launches ops evaluation data commands; do $(BIN)/python -m benchmarks.$$part || exit; done
	for part in model runtimes; do $(BIN)/python -m benchmarks.$$part --precision bf16 || exit; done

# GPU nodes often have no network, so this installs nothing: without .venv it uses the packages that PYTHON has.
gpu-check: RUN = $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
gpu-check:
	$(RUN) -m benchmarks.gpu_check $(PARTS)
