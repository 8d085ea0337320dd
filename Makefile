# `make demo` and `make test` need only a fresh clone, Python 3.11 or later and a C++ compiler.
PYTHON ?= python3
# Which ONNX Runtime to install: cpu or gpu.
RUNTIME ?= $(if $(and $(shell command -v nvcc),$(shell nvidia-smi -L 2>/dev/null | grep ^GPU)),gpu,cpu)

BIN := .venv/bin
NATIVE_SOURCES := $(shell find custom_ops cmake -type f) CMakeLists.txt pyproject.toml
CLANG_FORMATTED = $(shell find custom_ops examples tests -name '*.h' -o -name '*.cc' -o -name '*.cpp' -o -name '*.cu' -o -name '*.java')

.PHONY: demo test lint format install wheels

demo: install
	@echo "== An encoder of MiniLM's sizes, on 16 texts of 8 to 128 tokens"
	$(BIN)/python -m models.encoder build/demo/encoder.onnx --preset minilm
	$(BIN)/ort-attention fuse build/demo/encoder.onnx -o build/demo/encoder-fused.onnx --strict
	$(BIN)/ort-attention bench build/demo/encoder.onnx --batch 16 --lengths 8-128
	@echo "== A decoder, on a prompt of 2,048 tokens"
	$(BIN)/python -m models.decoder build/demo/decoder.onnx --preset demo
	$(BIN)/ort-attention fuse build/demo/decoder.onnx -o build/demo/decoder-fused.onnx --strict
	$(BIN)/ort-attention bench build/demo/decoder.onnx --lengths 2048

test: install
	$(BIN)/python -m pytest -q

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CLANG_FORMATTED)
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CLANG_FORMATTED)

# PRODUCTS chooses among those that release/build lists.
wheels: .venv/tools
	$(BIN)/pip install -q -r release/requirements.txt
	PATH="$(abspath $(BIN)):$$PATH" release/build $(PRODUCTS)

install: .venv/installed

# The build tools stay in the environment, so that their paths stay the same and a rebuild is incremental.
.venv/tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q scikit-build-core cmake ninja
	touch $@

.venv/installed: .venv/tools $(NATIVE_SOURCES)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install -q --no-build-isolation -e ".[$(RUNTIME),test,lint]"
	touch $@
