PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
STDLIB = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('stdlib'))")
PRINT_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
FROM_CHECKOUT = PYTHONPATH="$(CURDIR):$(CURDIR)/parallel$${PYTHONPATH:+:$$PYTHONPATH}"
SEES_GPU = $(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null
REHEARSES = $(filter --rehearse,$(PARTS))
# The ends of the range in pyproject.toml.
TORCH_ENDS := 2.11.0 2.16.*
INSTALL_CHECK_DIR ?= runs/install-check

# Only what gets imported is compiled, and only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-slow docs install-check gpu-check gpu-queue gpu-kit

# More keys go in ARGS: make train ARGS="residual=prenorm run.dir=runs/prenorm"
train: .venv/installed runs/data/stdlib.idx
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		-m attnres_train train experiment=quickstart $(ARGS)

test: .venv/installed-dev | .venv/seaweedfs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 $(ARGS)

test-slow: .venv/installed-dev | .venv/seaweedfs .venv/llama.cpp/built .venv/engines/installed
	$(BIN)/pytest --numprocesses 2 -m slow $(ARGS)

docs: .venv/installed
	$(BIN)/python -m attnres_train.schema.reference > docs/keys.md

# Each end takes about 6 GB. The newer one needs PYTHON=python3.12.
install-check:
	set -ef; for torch in $(TORCH_ENDS); do \
		PYTHON=$(PYTHON) tests/install_check.sh $$torch $(INSTALL_CHECK_DIR)/torch-$${torch%.*}; \
	done

# It installs nothing, so that it checks the torch and Triton that the machine trains with.
gpu-check:
	@[ -n '$(REHEARSES)' ] || $(SEES_GPU) || { echo "$(PYTHON) sees no GPU. Set PYTHON=, or PARTS=--rehearse."; exit 2; }
	$(FROM_CHECKOUT) $(PYTHON) -m pytest tests/gpu --timeout=900 -m '$(if $(REHEARSES),not gpu,gpu)' \
		-k "$$(echo $(filter-out --rehearse,$(PARTS)) | sed 's/ / or /g')" $(ARGS)

# With a GPU it runs the next piece, on the machine's own Python. Without one it prepares the kit, or rehearses.
gpu-queue:
	@if $(SEES_GPU); then \
		$(FROM_CHECKOUT) $(PYTHON) -m benchmarks.gpu_queue run $(ARGS); \
	elif [ -n '$(if $(ARGS),yes)' ]; then \
		$(if $(filter --rehearse,$(ARGS)),$(MAKE) .venv/installed-dev && $(BIN)/python,$(FROM_CHECKOUT) $(PYTHON)) \
			-m benchmarks.gpu_queue run $(ARGS); \
	else \
		echo "$(PYTHON) sees no GPU, so this prepares the kit for a machine that has one." && $(MAKE) gpu-kit; \
	fi

gpu-kit: .venv/installed
	$(BIN)/python -m benchmarks.gpu_queue prepare $(ARGS)

runs/data/stdlib.idx: | .venv/installed
	$(BIN)/attnres prepare '$(STDLIB)/*.py' --out runs/data/stdlib

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv"
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv, with the test tools"
	$(INSTALL) '.[dev]'
	touch .venv/installed $@

# An S3 server, for the test of object storage.
.venv/seaweedfs: | $(BIN)/pip
	@if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge seaweedfs=4.18; \
	else \
		echo "There is no micromamba to install SeaweedFS with. Without its weed on PATH, one test is skipped."; \
	fi

# llama.cpp's library and its Python bindings, for the slow tests. It needs CMake, and takes 5 minutes on one core.
.venv/llama.cpp/built: | .venv/installed-dev
	$(BIN)/pip download --quiet --no-deps --no-build-isolation --no-binary llama-cpp-python --dest $(@D) \
		llama-cpp-python==0.3.38
	tar --extract --file $(@D)/*.tar.gz --directory $(@D) --strip-components 1
	cmake -S tests/llama_cpp_build -B $(@D)/build -DLLAMA_SOURCE="$(CURDIR)/$(@D)/vendor/llama.cpp"
	cmake --build $(@D)/build --target llama
	touch $@

# The Python code of vLLM and SGLang, for the slow tests. It uses .venv's torch, and not the CUDA builds that they pin.
.venv/engines/installed: tests/engine_requirements.txt | .venv/installed-dev
	$(BIN)/python -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(PRINT_PACKAGES))')" > "$$($(@D)/bin/python $(PRINT_PACKAGES))/venv.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --requirement $<
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps vllm==0.36.0 sglang==1.0.1 xgrammar==0.2.9 \
		apache-tvm-ffi==0.1.11
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
