# Shortcuts for CMake and the tests; docs/contributing.md describes them.
BUILD ?= build
VENV ?= .venv
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
DEMO_MODEL ?= hf://openai-community/gpt2

export TENSORLIFT_BUILD = $(abspath $(BUILD))
configure = cmake -S . -B $(BUILD) $(if $(wildcard $(BUILD)/CMakeCache.txt),,$(if $(shell command -v ninja),-G Ninja))
with_python = -DTENSORLIFT_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
c_files = $(shell find $(1) -name '*.[ch]' 2>/dev/null | sort)

.PHONY: all install demo test test-full test-c test-sanitized lint venv vllm vllm-newest sglang ucm clean
.NOTPARALLEL:

all:
	$(configure) $(CMAKE_FLAGS)
	cmake --build $(BUILD) --parallel $(JOBS) --target tensorlift_command

install: all
	cmake --install $(BUILD) --prefix $(PREFIX)

demo:
	tools/install-packages build demo
	$(MAKE) --no-print-directory all
	cmake --build $(BUILD) --target bench_demo
	tools/demo $(BUILD) $(DEMO_MODEL)

# Debian 12 has no S3 server that a test can start, and no ggml. Without micromamba those tests skip, and say so.
test-full: export PATH := $(PATH):$(abspath $(BUILD))/programs/bin
test-full: $(if $(shell command -v micromamba),$(BUILD)/programs/bin/rclone)
$(BUILD)/programs/bin/rclone:
	-micromamba create --yes --quiet --prefix $(abspath $(BUILD))/programs --channel conda-forge rclone 'llama.cpp=*=cpu*'

# The oldest and newest Pythons, and one whose headers take None to be immortal.
test-full: $(if $(shell command -v micromamba),$(addprefix $(BUILD)/pythons/,3.10 3.12 3.14))
$(BUILD)/pythons/%:
	-micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge python=$* numpy

test-full: vllm-newest
vllm:
	tools/install-vllm $(BUILD)/vllm
vllm-newest: vllm
	tools/install-newest-vllm $(BUILD)/vllm-newest $(BUILD)/vllm

test-full: sglang
sglang: vllm
	-tools/install-sglang $(BUILD)/sglang $(BUILD)/vllm

test test-full: ucm
ucm: venv
	-tools/install-ucm $(VENV)/bin/python $(BUILD)/ucm

test test-full: venv
	$(MAKE) --no-print-directory test-c CMAKE_FLAGS='$(CMAKE_FLAGS) $(with_python)'
	$(if $(filter test-full,$@),$(VENV)/bin/python -m pytest --full,tools/run-pytest $(VENV)/bin/python)

test-c:
	$(configure) -DTENSORLIFT_TESTS=ON $(CMAKE_FLAGS)
	cmake --build $(BUILD) --parallel $(JOBS)
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	@echo "C tests that were skipped: $$(grep -c '^skipped: ' $(BUILD)/Testing/Temporary/LastTest.log)"
	@sed -n 's/^skipped: //p' $(BUILD)/Testing/Temporary/LastTest.log | sort | uniq -c

# Needs what `make test` has set up, as does `lint`.
test-sanitized:
	$(MAKE) --no-print-directory test-c BUILD=$(BUILD)-sanitized \
	    CMAKE_FLAGS='$(CMAKE_FLAGS) -DTENSORLIFT_SANITIZE=address,undefined'
	TENSORLIFT_BUILD=$(TENSORLIFT_BUILD)-sanitized $(VENV)/bin/python -m pytest tests/cli

lint:
	tools/install-packages lint
	clang-format --dry-run --Werror $(call c_files,include src cli python examples bench tests)
	$(configure) -DTENSORLIFT_TESTS=ON $(CMAKE_FLAGS) $(with_python)
	printf '%s\n' $(filter %.c,$(call c_files,src cli python bench tests)) examples/load.c | grep -v /windows \
	    | xargs -P $(JOBS) -n 4 clang-tidy --quiet -p $(BUILD) --extra-arg=-fno-caret-diagnostics
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

venv:
	tools/install-packages build demo test
	test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet '.[test]'

include tools/faults.mk tools/fuzz.mk tools/kernels.mk tools/platforms.mk tools/sanitizers.mk tools/windows.mk

clean:
	rm -rf $(BUILD) $(addprefix $(BUILD)-,arm fuzz macos portable sanitized tsan windows)
