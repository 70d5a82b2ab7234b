MODEL ?= HuggingFaceTB/SmolVLM-256M-Instruct
MATCHER ?= siglip
HOST ?= 127.0.0.1
PORT ?= 8000
PYTHON ?= python3
ARGS ?=
# The best-scoring options in docs/quality.md. Set AGLA= for the paper's method.
AGLA ?= --agla-view zoom --agla-alpha 1 --agla-beta 0.1
# SmolVLM splits an image into up to 17 tiles, which take many seconds to encode on a CPU.
NO_TILING_ARGS := --mm-processor-kwargs '{"do_image_splitting": false}'

# Without cached bytecode, every process would recompile torch and vLLM.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
INSTALLED := .venv/.installed
LAVIS := .venv-lavis

.PHONY: install serve test test-models test-scale test-lavis check-gpu soak seams lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@

serve: install
	VLLM_HOST_IP=$${VLLM_HOST_IP:-127.0.0.1} VLLM_NO_USAGE_STATS=1 $(BIN)/vllm serve "$(MODEL)" \
		--agla --agla-matcher "$(MATCHER)" $(AGLA) --host $(HOST) --port $(PORT) \
		$(if $(findstring SmolVLM,$(MODEL)),$(NO_TILING_ARGS)) $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

test-models: install
	$(BIN)/pytest -v -m "" tests/models $(ARGS)

test-scale: install
	$(BIN)/pytest -v -m "" tests/scale $(ARGS)

# LAVIS pins a transformers version that vLLM cannot use, so it has a separate environment.
# That has the same torch version, so that timings are comparable.
$(LAVIS)/.installed: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python 3.11 $(LAVIS)
	$(BIN)/uv pip install --quiet --python $(LAVIS)/bin/python salesforce-lavis==1.0.2 matplotlib \
		'numpy<2' 'setuptools<80' \
		"torch==$$($(BIN)/python -c 'from importlib.metadata import version; print(version("torch"))')"
	touch $@

test-lavis: $(LAVIS)/.installed
	$(BIN)/pytest -s tests/lavis $(ARGS)

check-gpu: install
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

soak: install
	$(BIN)/python -m tests.soak $(ARGS)

seams: install
	$(BIN)/python -m tools.check_patch_targets $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
