# `make demo` and `make test` do all their own set-up, in .venv and build/.
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
# Off for the package, so that a newer compiler's warning cannot stop the demo. CI turns it on.
WERROR ?= OFF
PACKAGE_BUILD = $(BUILD)/$(notdir $(VENV))
export PATH := $(abspath $(VENV))/bin:$(PATH)

C_FILES = $(shell git ls-files --cached --others --exclude-standard '*.c' '*.h' '*.cu' '*.cuh' | grep -vE '^tests/(golden|abi1)/')
NATIVE_INPUTS := CMakeLists.txt pyproject.toml $(shell find cmake include ops src -not -name '*.pyc' -not -name __pycache__) \
                 $(shell find python bench -mindepth 1 -type d -not -name __pycache__)
CLANG_FORMAT ?= clang-format-14

.PHONY: demo test slow-tests install c lint format docs bench clean

demo: install
	python examples/demo.py

test: install c
	ctest --test-dir $(BUILD)/c --parallel $(JOBS) --output-on-failure
	OMP_WAIT_POLICY=passive python -m pytest --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile -m "not slow"

slow-tests: install
	OMP_WAIT_POLICY=passive python -m pytest --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile -m slow

install: $(VENV)/.installed

$(VENV)/.tools: requirements-dev.txt tools/setup tools/install-torch
	tools/setup $(VENV)
	touch $@

# Installs again if the build folder was removed, since `make c` needs it.
$(PACKAGE_BUILD)/builtin_ops/libferrule_ops.so:

$(VENV)/.installed: $(VENV)/.tools $(NATIVE_INPUTS) $(PACKAGE_BUILD)/builtin_ops/libferrule_ops.so
	python -m pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps \
	    -Cbuild-dir=$(PACKAGE_BUILD) -Ccmake.define.FERRULE_WERROR=$(WERROR) --editable .
	touch $@

# The build with no Python in it, and the C tests. It borrows the package's operators, which are slow to compile.
c: install
	cmake -S . -B $(BUILD)/c -G Ninja -DFERRULE_WERROR=ON --log-level=WARNING \
	    -DFERRULE_BUILT_OPS=$(abspath $(PACKAGE_BUILD))/builtin_ops
	cmake --build $(BUILD)/c

lint: install c
	@$(CLANG_FORMAT) --dry-run --Werror $(C_FILES)
	@tools/tidy $(BUILD)/c $(filter %.c,$(C_FILES))
	ruff format --check --no-cache
	ruff check --no-cache
	mypy
	PYTHONPATH=python lint-imports --no-cache
	python tools/operator_docs.py --check
	python tools/interface_docs.py --check
	python tools/performance_docs.py --check

format: $(VENV)/.tools
	@$(CLANG_FORMAT) -i $(C_FILES)
	ruff check --fix-only --quiet
	ruff format --quiet

docs: install
	python tools/operator_docs.py
	python tools/interface_docs.py
	python tools/performance_docs.py

# The peers get an environment of their own, since ExecuTorch's operators would replace those under test.
bench:
	$(MAKE) install VENV=$(BUILD)/peers
	$(BUILD)/peers/bin/python -m pip install --quiet apache-tvm-ffi executorch==1.4.1 gguf llama-cpp-python \
	    onnx onnxruntime onnxruntime-genai onnx-ir openvino peft compressed-tensors ctranslate2 sentencepiece
	$(BUILD)/peers/bin/python -m pip install --quiet --no-deps --no-build-isolation auto-gptq==0.7.1 autoawq==0.2.9
	$(BUILD)/peers/bin/python -m pytest tests/peers
	mkdir -p $(BUILD)/figures
	for suite in overhead hosts build operators attention linear model serve; do \
	    $(BUILD)/peers/bin/ferrule bench $$suite --json $(BUILD)/figures/$$suite.json || exit; done
	FERRULE_CPU_TIER=avx2 $(BUILD)/peers/bin/ferrule bench attention --op decode --json $(BUILD)/figures/attention-avx2.json
	$(BUILD)/peers/bin/python tools/performance_docs.py --take $(BUILD)/figures

clean:
	rm -rf $(BUILD) $(VENV)

# The sdist and the manylinux wheel, in build/dist, each tried in a new environment. ROUTES=wheel tries only that.
.PHONY: ship
ship: $(VENV)/.tools
	tools/ship $(BUILD)/dist $(ROUTES)

# One wheel under several releases of PyTorch, such as RELEASES="2.12 newest". It needs micromamba.
.PHONY: versions
versions:
	tools/versions $(BUILD)/versions $(RELEASES)

# The seeded property tests and the checker, over more cases than CI has time for.
SEEDS ?= 0:1000
.PHONY: properties
properties: install
	FERRULE_TEST_SEEDS=$(SEEDS) OMP_NUM_THREADS=1 python -m pytest --numprocesses $(JOBS) \
	    tests/capture/test_random_modules.py tests/capture/test_random_settings.py tests/models/test_random_sequences.py
	ferrule check builtin
	for name in mamba cross_entropy nms adamw; do ferrule check examples/$$name || exit; done

# The share of small changes to the examples' kernels that `ferrule check` reports. MUTANTS="--each 1000" tries all.
.PHONY: mutants
mutants: install
	OMP_WAIT_POLICY=passive python tools/mutants.py $(MUTANTS)

# Every architecture in transformers that can be built small, accelerated against stock. It writes docs/architectures.md.
.PHONY: sweep
sweep: install
	FERRULE_TEST_SWEEP=1 OMP_NUM_THREADS=1 python -m pytest tests/models/test_architectures.py --numprocesses $(JOBS)

# Published models, accelerated against stock. It downloads 4 GB, and needs 16 GB of memory.
.PHONY: checkpoints
checkpoints: install
	python -m pip install --quiet sentence-transformers
	FERRULE_TEST_CHECKPOINTS=1 python -m pytest tests/models/test_checkpoints.py

# The CUDA path with no GPU: a build of PyTorch for CUDA, such as RELEASE=2.13.0, over a stand-in for the runtime.
.PHONY: stand-in
stand-in: install
	tools/stand-in $(BUILD)/stand-in $(RELEASE)

# On a GPU, with the PyTorch that PYTHON has. It installs nothing, so it needs no network.
.PHONY: gpu
gpu:
	tools/gpu $(BUILD)/gpu

# LangChain and lm-evaluation-harness against the server, in an environment of their own. It downloads 3 GB.
.PHONY: clients
clients:
	$(MAKE) install VENV=$(BUILD)/clients-venv
	$(BUILD)/clients-venv/bin/python -m pip install --quiet accelerate langchain-openai "lm_eval[api]"
	FERRULE_TEST_CHECKPOINTS=1 $(BUILD)/clients-venv/bin/python -m pytest tests/clients/test_clients.py
