PYTHON ?= python3
TORCH ?= torch==2.13.0
# Test processes. 0 runs the tests in one, as a debugger needs.
WORKERS ?= 2
CLANG ?= clang++

BIN := .venv/bin
READY := .venv/.ready
WHEEL_TOOLS := build/wheel-tools
WITH_WHEEL_TOOLS := PATH="$(CURDIR)/$(WHEEL_TOOLS)/bin:$$PATH"
CXX_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h')

# The tests run on the binary that was built with warnings as errors, which saves a build.
STRICT := FASTCLONE_CXXFLAGS="-Wall -Wextra -Werror $(FASTCLONE_CXXFLAGS)"
NATIVE := FASTCLONE_REQUIRE_NATIVE=1
APART := (soak or sanitized or race or smoke)
GPU_TESTS := tests/gpu tests/deepcopy/test_gpu.py tests/internals/test_copying.py \
	tests/inplace/test_ema_module.py
NATIVE_TESTS := -m "not packaging and not $(APART)"
MEMORY_TESTS := tests/core tests/snapshot tests/deepcopy/test_storages.py
# A binary's key has the flags and not the compiler, so a flag names it.
BY_CLANG := -Wall -Wextra -Werror -DBUILT_BY=$(notdir $(CLANG))

.PHONY: demo bench test test-all lint format test-native test-fallback test-sanitized
.PHONY: test-packaging test-bench
.PHONY: test-simulated soak race cross portable clang free-threaded matrix gpu wheel test-wheel
# Timings and the two-core build suffer from running side by side.
.NOTPARALLEL:

demo: $(READY)
	$(NATIVE) $(BIN)/python -m bench.demo $(if $(MODEL),--model $(MODEL))

bench: $(READY)
	$(NATIVE) $(BIN)/python -m bench $(ARGS)

# With a test process on each core, threads that spin while they wait triple the time.
test-%: export OMP_WAIT_POLICY := passive
portable clang: export OMP_WAIT_POLICY := passive

test: lint test-native test-simulated test-fallback

test-all: test test-sanitized test-packaging test-bench

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(READY)
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

test-native: $(READY)
	$(STRICT) $(BIN)/python -m fastclone build
	$(STRICT) $(NATIVE) $(BIN)/python -m pytest -n $(WORKERS) $(NATIVE_TESTS) $(ARGS)

# In a process of its own, because the simulated devices cannot be removed again.
test-simulated: $(READY)
	$(STRICT) $(NATIVE) $(BIN)/python -m pytest --simulate -m "(gpu or simulated) and not smoke" \
		tests/simulator $(GPU_TESTS) $(ARGS)

test-fallback: $(READY)
	FASTCLONE_DISABLE_NATIVE=1 $(BIN)/python -m pytest -n $(WORKERS) \
		-m "not native and not packaging and not slow and not $(APART)" $(ARGS)

test-sanitized: $(READY)
	$(BIN)/python -m pytest -m sanitized tests/sanitizers $(ARGS)

test-packaging: $(READY)
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder \
		tests/packaging $(ARGS)

# Runs the benchmark on miniatures. Its figures mean nothing.
test-bench: $(READY)
	$(STRICT) $(NATIVE) $(BIN)/python -m pytest -n $(WORKERS) -m smoke tests/test_bench.py $(ARGS)
	$(STRICT) $(NATIVE) $(BIN)/python -m pytest --simulate -m smoke tests/simulator $(ARGS)

soak: $(READY)
	$(NATIVE) $(BIN)/python -m pytest -m soak $(ARGS)

race: $(READY)
	$(BIN)/python -m pytest -m race tests/sanitizers $(ARGS)

# Needs aarch64-linux-gnu-g++ and qemu-aarch64: Debian's g++-aarch64-linux-gnu and qemu-user.
cross: $(READY) build/aarch64/torch
	$(BIN)/python -m pytest tests/sanitizers/cross.py $(ARGS)

# This release's aarch64 wheel needs no CUDA libraries.
build/aarch64/torch: | $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --only-binary :all: \
		--platform manylinux_2_28_aarch64 --python-version 3.11 --target $(@D) torch==2.10.0

# The suite as macOS builds it: with clang, and with no call that only Linux has.
portable: $(READY)
	CXX=$(CLANG) FASTCLONE_CXXFLAGS="$(BY_CLANG) -DFASTCLONE_PORTABLE" $(NATIVE) \
		$(BIN)/python -m pytest -n $(WORKERS) $(NATIVE_TESTS) $(ARGS)

# What `portable` leaves out, under clang too.
clang: $(READY)
	CXX=$(CLANG) FASTCLONE_CXXFLAGS="$(BY_CLANG)" $(NATIVE) \
		$(BIN)/python -m pytest -n $(WORKERS) $(NATIVE_TESTS) $(MEMORY_TESTS) $(ARGS)

free-threaded:
	MATRIX=3.14t scripts/matrix.sh $(NATIVE_TESTS) $(ARGS)

matrix:
	scripts/matrix.sh $(ARGS)

# TORCHES="2.13.0 2.14.1" names the versions of torch that get a binary.
wheel: $(WHEEL_TOOLS)/.ready
	rm -rf build/wheel
	$(WITH_WHEEL_TOOLS) python scripts/wheels.py compile build/wheel/binaries
	$(WITH_WHEEL_TOOLS) FASTCLONE_BINARIES=build/wheel/binaries \
		python -m build --wheel --outdir build/wheel/raw
	$(WITH_WHEEL_TOOLS) python scripts/wheels.py tag build/wheel/raw/*.whl build/wheel
	mkdir -p dist && cp build/wheel/*.whl dist

test-wheel: wheel
	$(WITH_WHEEL_TOOLS) WHEEL=$$(echo build/wheel/*.whl) \
		python -m pytest --noconftest tests/packaging/check_wheel.py $(ARGS)

$(WHEEL_TOOLS)/.ready: scripts/wheel-tools.txt
	$(PYTHON) -m venv --clear $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/python -m pip install --quiet --requirement $<
	touch $@

# For a machine that has its own CUDA torch: uses the python on PATH and installs nothing.
gpu:
	scripts/gpu.sh $(ARGS) -- $(GPU_TESTS)

# torch goes in first and alone, or a test library would pull in the newest one.
$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

# The manual's tools have an environment of their own, with no torch in it.
DOCS_TOOLS := build/docs-tools

.PHONY: docs
docs: $(DOCS_TOOLS)/.ready
	$(DOCS_TOOLS)/bin/python -m mkdocs build

$(DOCS_TOOLS)/.ready: scripts/docs-tools.txt
	$(PYTHON) -m venv --clear $(DOCS_TOOLS)
	$(DOCS_TOOLS)/bin/python -m pip install --quiet --requirement $<
	touch $@
