PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
tests = $(wildcard $(patsubst %,tests/*/test_%.py,$(1)))

.PHONY: demo test test-soak test-free-threaded test-emulated test-exports test-gpu lint bench bench-gpu

demo: $(VENV)/has-base
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-soak: $(VENV)/has-test
	SOAK_SECONDS=600 $(BIN)/pytest tests/runtime/test_soak.py -s

FREE_THREADED ?= python3.14t
test-free-threaded:
	$(FREE_THREADED) -m venv $(VENV)/free-threaded
	$(VENV)/free-threaded/bin/pip install --quiet --editable . hypothesis pytest
	RACE_SECONDS=30 $(VENV)/free-threaded/bin/pytest tests/runtime/test_free_threading.py \
		tests/frontends/test_call_cache.py tests/frontends/test_jit_*.py

# Needs qemu-user and micromamba, and is slow: LLVM itself is emulated.
EMULATED_TESTS := $(call tests,kernels faults attention maths narrow ops) \
	-k "not (mkl or cblas or real_libraries or _instruction or to_the_31 or x86-64 or random or plain_loop or memory)"
test-emulated: $(VENV)/has-test
	PYTHON=$(BIN)/python EMULATED=$(VENV)/emulated sh tests/emulated.sh aarch64 neoverse-n1 $(EMULATED_TESTS)
	PYTHON=$(BIN)/python EMULATED=$(VENV)/emulated sh tests/emulated.sh x86_64 Nehalem $(EMULATED_TESTS)

test-exports: $(VENV)/has-exporters
	TEST_EXPORTS=1 $(BIN)/pytest tests/frontends/test_exports.py

# Without a GPU these run on the simulator, and the models then take hours.
PORTABLE := $(call tests,ops maths fusion faults arrays attention einsum blas grouped narrow onnx extremes)
test-gpu: $(VENV)/has-gpu
	$(BIN)/pytest tests/gpu tests/graph/test_registry.py
	TEST_TARGET=cuda $(BIN)/pytest $(PORTABLE)
	TEST_TARGET="cuda -libs=cublas" $(BIN)/pytest $(PORTABLE)

# mypy cannot see through an editable install's folder mapping, so it checks a real one.
lint: $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --no-compile --target build/typed .
	MYPYPATH=build/typed $(BIN)/mypy -p stratagemm

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/compare.py --chart docs/speed.png
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/tuning.py

bench-gpu: $(VENV)/has-gpu
	$(BIN)/python benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.$(if $(filter base,$*),,[$*])'
	touch $@
