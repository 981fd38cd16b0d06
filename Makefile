PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
SOURCE := client common deploy server strategies
SELDOM_IMPORTED := /(tests|pip|mypy|rllib|torch/testing|transformers/models/(?!auto|roberta/)\w+)/

PINS := deploy/kit/pins
RESOLVE := "$(CURDIR)/$(BIN)/uv" pip compile --quiet --python-version 3.11 --only-binary :all: --no-header --no-annotate
ARM64 := --python-platform aarch64-manylinux_2_28
TX2 := --python-platform aarch64-manylinux2014

# The tests start hundreds of processes, and each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint setup faults boards pins

demo: setup
	rm -rf runs/demo
	$(BIN)/fewfed run examples/demo/recipe.toml --out runs/demo
	$(BIN)/fewfed predict runs/demo --input examples/demo/new.csv

# One worker more than cores, since the tests of real processes often wait.
test: lint
	$(BIN)/pytest --numprocesses 3 --dist worksteal

quick: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow and not system"

faults: setup
	$(BIN)/python -m benchmarks.faults

boards: setup
	$(BIN)/python -m benchmarks.boards

# Keeps the versions that are pinned. To move them, delete the .txt files first.
pins: setup
	cd $(PINS) && $(RESOLVE) $(ARM64) device.in runtime.in arm64.in -o arm64.txt
	cd $(PINS) && $(RESOLVE) $(ARM64) light.in runtime.in --override light-overrides.in -o arm64-light.txt
	cd $(PINS) && $(RESOLVE) $(TX2) device.in tx2.in --override tx2-overrides.in -o tx2.txt
	cd $(PINS) && $(RESOLVE) $(TX2) light.in --override light-overrides.in -o tx2-light.txt
	cd $(PINS) && grep -v '^#' tx2-runtime.in | tee -a tx2.txt >>tx2-light.txt

# mypy and import-linter need the root folders laid out as they are installed.
lint: setup
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	rm -rf .typing && mkdir .typing && cp -Rp api .typing/fewfed && cp -Rp $(SOURCE) .typing/fewfed
	$(BIN)/mypy --package fewfed
	PYTHONPATH=.typing $(BIN)/lint-imports --no-logo

setup: .venv/installed

# On Linux the default torch brings gigabytes of CUDA. Without a GPU, take the CPU build: from pip's own
# sources if they have it, else from PyTorch's, which uv knows. Bytecode matters, since a run starts many
# processes; compileall makes it on every core, and trips over a few files that nothing imports.
.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fewfed needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(BIN)/pip install --quiet --no-compile --no-deps '$(TORCH)+cpu' 2>/dev/null || \
			$(INSTALL) --torch-backend cpu '$(TORCH)'; \
	fi
	$(INSTALL) '$(TORCH)' --editable '.[dev,ray]'
	$(BIN)/python -m compileall -qq -j 0 -x '$(SELDOM_IMPORTED)' .venv/lib api $(SOURCE) || true
	touch $@
