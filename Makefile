PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
NATIVE := CMakeLists.txt $(wildcard kernels/cpu/*.cpp kernels/cpu/*.h)

.PHONY: demo test lint bench gpu-check venv clean

demo: $(READY)
	$(BIN)/python -m examples.demo

test: $(READY)
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter-out CMakeLists.txt,$(NATIVE))

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

# Offline, with the packages that PYTHON already has. Only if it lacks them is .venv made.
gpu-check:
	@if $(PYTHON) scripts/gpu_check.py --can-run; then $(PYTHON) scripts/gpu_check.py $(ARGS); \
	else $(MAKE) venv && $(BIN)/python scripts/gpu_check.py $(ARGS); fi

venv: $(READY)

$(READY): pyproject.toml constraints.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

clean:
	rm -rf .venv build dist results
