# `make demo` and `make test` do all their own set-up, in .venv and build/.
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
export PATH := $(abspath $(VENV))/bin:$(PATH)

C_FILES = $(shell git ls-files --cached --others --exclude-standard '*.c' '*.h' '*.cu' | grep -vE '^tests/(golden|abi1)/')
NATIVE_INPUTS := CMakeLists.txt pyproject.toml $(shell find cmake include ops src -not -name '*.pyc' -not -name __pycache__) \
                 $(shell find python bench -mindepth 1 -type d -not -name __pycache__)
CLANG_FORMAT ?= clang-format-14

.PHONY: demo test install c lint format docs bench clean

demo: install
	python examples/demo.py

test: install c
	ctest --test-dir $(BUILD)/c --parallel $(JOBS) --output-on-failure
	python -m pytest

install: $(VENV)/.installed

$(VENV)/.tools: requirements-dev.txt tools/setup
	tools/setup $(VENV)
	touch $@

$(VENV)/.installed: $(VENV)/.tools $(NATIVE_INPUTS)
	python -m pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps \
	    -Cbuild-dir=$(BUILD)/$(notdir $(VENV)) --editable .
	touch $@

# The build with no Python in it, and the C tests.
c: $(VENV)/.tools
	cmake -S . -B $(BUILD)/c -G Ninja -DFERRULE_WERROR=ON --log-level=WARNING
	cmake --build $(BUILD)/c

lint: install c
	$(CLANG_FORMAT) --dry-run --Werror $(C_FILES)
	tools/tidy $(BUILD)/c $(filter %.c,$(C_FILES))
	ruff format --check
	ruff check
	mypy
	python tools/operator_docs.py --check

format: $(VENV)/.tools
	$(CLANG_FORMAT) -i $(C_FILES)
	ruff check --fix-only --quiet
	ruff format --quiet

docs: install
	python tools/operator_docs.py

# The peers get an environment of their own, since ExecuTorch's operators would replace those under test.
bench:
	$(MAKE) install VENV=$(BUILD)/peers
	$(BUILD)/peers/bin/python -m pip install --quiet apache-tvm-ffi executorch==1.4.1 llama-cpp-python matplotlib onnx onnxruntime
	$(BUILD)/peers/bin/python -m pytest tests/peers
	$(BUILD)/peers/bin/ferrule bench overhead
	$(BUILD)/peers/bin/ferrule bench build
	$(BUILD)/peers/bin/ferrule bench operators --json $(BUILD)/operators.json
	$(BUILD)/peers/bin/ferrule bench attention --json $(BUILD)/attention.json --plot $(BUILD)/attention.png

clean:
	rm -rf $(BUILD) $(VENV)

# One wheel under several releases of PyTorch, such as RELEASES="2.12 newest". It needs micromamba.
.PHONY: versions
versions:
	tools/versions $(BUILD)/versions $(RELEASES)
