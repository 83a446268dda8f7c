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
	for part in model launches ops evaluation data commands; do $(BIN)/python -m benchmarks.$$part || exit; done

# GPU nodes often have no network, so this installs nothing: without .venv it uses the packages that PYTHON has.
gpu-check: RUN = $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
gpu-check: OP_TESTS = $(patsubst %,tests/ops/test_%.py,nms soft_nms matching regions registration doctor)
gpu-check: SANITIZE = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no --kernel-name kns=detlight
gpu-check:
	@$(RUN) -c 'import sys, importlib.util as u; missing = [n for n in ("torch", "torchvision", "timm", "pytest") if not u.find_spec(n)]; sys.exit(bool(missing) and "error: $(RUN) lacks " + ", ".join(missing) + ": run make install, or name another Python in PYTHON")'
	@$(RUN) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "error: torch sees no GPU, so nothing was checked. make test runs the CUDA kernels in emulation.")'
	@command -v compute-sanitizer >/dev/null || { echo "error: compute-sanitizer is not on PATH; it comes with the CUDA toolkit"; exit 1; }
	$(RUN) setup.py --quiet build_ext --inplace
	$(RUN) -m detlight.doctor
	$(RUN) -m pytest -q -m gpu $(OP_TESTS) tests/gpu
	$(SANITIZE) --tool memcheck $(RUN) -m pytest -q -m gpu $(OP_TESTS)
	$(SANITIZE) --tool racecheck $(RUN) -m detlight.doctor
	$(SANITIZE) --tool synccheck $(RUN) -m detlight.doctor
	$(RUN) -m benchmarks.ops --device cuda
	$(RUN) -m benchmarks.model --device cuda
