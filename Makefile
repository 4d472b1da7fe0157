PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
CUDA_BIN := .venv-cuda/bin
CUDA_READY := .venv-cuda/.ready
EXTENSION := build/extension/.ready
NO_EXTENSION := SKBUILD_WHEEL_CMAKE=false SKBUILD_WHEEL_PY_API=py3
NATIVE := CMakeLists.txt $(wildcard kernels/cpu/*.cpp kernels/cpu/*.h)
# Python compiles the few modules that are used. Were it not to keep them, every process would.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# With a compiler at hand, a build that fails is an error, and not an install without the extension.
export FASTBATCH_REQUIRE_EXTENSION ?= $(if $(shell command -v $(CXX)),1,0)

.PHONY: demo test test-cuda test-torchvision lint docs bench bench-images gpu-check venv clean

demo: $(READY)
	$(BIN)/python -m examples.demo

# ARGS="--sample 1" runs all of the slow tests, and of those that Triton's interpreter runs.
test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal --sample 20 $(ARGS)

# The tests that touch a device: on a real GPU where there is one, and otherwise under cudasim.
ON_DEVICE := -m pytest -n 2 -m "(cuda or device or triton) and not large" $(ARGS)
test-cuda: $(CUDA_READY)
	@if $(CUDA_BIN)/python -c "import torch; exit(not torch.cuda.is_available())"; then \
	  $(CUDA_BIN)/python $(ON_DEVICE); \
	else PYTHONPATH="$(abspath tools)" $(CUDA_BIN)/python $(ON_DEVICE) -p cudasim; fi

# torchvision is installed only beside the CUDA build of torch.
test-torchvision: $(CUDA_READY)
	$(CUDA_BIN)/python -m pytest -n 2 -m torchvision $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter-out CMakeLists.txt,$(NATIVE))

docs: $(READY)
	$(BIN)/sphinx-build --quiet --fail-on-warning --keep-going docs build/docs

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

bench-images: $(CUDA_READY)
	$(CUDA_BIN)/python $(INSTALL) --constraint constraints-cuda.txt kornia
	$(CUDA_BIN)/python -m benchmarks.run --only transforms recipes own_steps $(ARGS)

# Offline, with the packages that PYTHON already has. Only if it lacks them is .venv made.
gpu-check:
	@if $(PYTHON) tools/gpu_check.py --can-run; then $(PYTHON) tools/gpu_check.py $(ARGS); \
	else $(MAKE) venv && $(BIN)/python tools/gpu_check.py $(ARGS); fi

venv: $(READY)

$(BIN)/python $(CUDA_BIN)/python:
	$(PYTHON) -m venv $(dir $(@D))

# The extension does not link to torch, so both environments get copies of one build.
$(EXTENSION): pyproject.toml $(NATIVE) | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/python $(INSTALL) --no-deps --target $(@D) .
	touch $@

.venv/.packages: pyproject.toml constraints.txt | $(BIN)/python
	$(NO_EXTENSION) $(BIN)/python $(INSTALL) --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-cuda/.packages: pyproject.toml constraints-cuda.txt | $(CUDA_BIN)/python
	$(NO_EXTENSION) $(CUDA_BIN)/python $(INSTALL) --constraint constraints-cuda.txt \
	  torchvision --editable ".[test]"
	touch $@

$(READY) $(CUDA_READY): %/.ready: %/.packages $(EXTENSION)
	find $(dir $(EXTENSION)) -name '_fastbatch_cpu*' -exec install {} $*/lib/python3*/site-packages ';'
	touch $@

clean:
	rm -rf .venv .venv-cuda build dist results
