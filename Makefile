# Each target does its own set-up, in .venv and .tools. It needs Python 3.11 or newer.
PYTHON ?= python3
BENCH_DIR ?= .tools/bench
FUZZ_ROUNDS ?= 3000
FUZZ_SEED ?= 1
SOAK_SAVES ?= 6
LOWEST_DIR ?= .tools/lowest
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
PLANTED_DIR ?= .tools/planted
PLANTED_SEED ?= 1

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
CPU_TORCH := $(INSTALL) --no-deps $(shell grep ^torch== constraints.txt)+cpu
# pip would compile on one core. Some packages hold files for other Pythons, so errors are expected.
COMPILE := $(BIN)/python -m compileall -qq -j0 -x '/tests?/' .venv/lib shardflow flows tasks >/dev/null 2>&1 || true
# DeepSpeed looks for ninja on the PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo setup test test-slow test-soak test-planted test-work-pool test-install test-lowest fuzz lint docs bench bench-profile bench-place s3-server rclone postgres azurite clean

demo: .venv/.package
	$(BIN)/shardflow demo shardflow-demo

setup: .venv/.trainers s3-server azurite

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# Every real checkpoint resumed in DeepSpeed at six sizes and stages, and files over 4 GiB. It needs a C++ compiler.
test-slow: setup postgres .tools/paddle/.installed
	$(BIN)/python -m pytest -m slow

# `serve` over three trainers that save and prune, killed and restarted twice. It takes a few minutes.
test-soak: s3-server
	SOAK_SAVES=$(SOAK_SAVES) $(BIN)/python -m pytest -m slow --capture no tests/flows/test_soak.py

# Records runs with a planted cause and twenty healthy ones, and judges `profile` on them. Recordings are kept and reused.
test-planted: .venv/.dev
	$(BIN)/python -m tests.planted_causes "$(PLANTED_DIR)" --seed $(PLANTED_SEED)

# prefect.yaml on a real work pool: a process worker, a Prefect server on PostgreSQL, and MinIO.
test-work-pool: s3-server postgres
	$(BIN)/python -m pytest -m slow tests/flows/test_work_pool.py

test-install: .venv/.package
	bash tests/install.sh

# The main jobs at the lower bounds in pyproject.toml. On Linux, that release of torch brings some 3 GB of CUDA.
test-lowest: s3-server azurite
	$(BIN)/python -m tests.lowest_versions "$(LOWEST_DIR)"

fuzz: .venv/.dev
	FUZZ_ROUNDS=$(FUZZ_ROUNDS) FUZZ_SEED=$(FUZZ_SEED) $(BIN)/python -m pytest --numprocesses 2 tests/containers/test_fuzz.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# The two files that are generated from the options.
docs: .venv/.package
	$(BIN)/python docs/generate_options.py
	$(BIN)/shardflow run --schema > configs/schema.json

# ONLY picks some, as in `make bench ONLY="export migrate"`.
bench: .venv/.trainers s3-server rclone
	$(BIN)/python -m benchmarks "$(BENCH_DIR)" $(ONLY)

bench-profile: .venv/.package .tools/hta/.installed
	$(BIN)/python -m benchmarks.profile_traces "$(BENCH_DIR)" "$(TRACE)"

bench-place: .venv/.package
	$(BIN)/python -m benchmarks.placement

# On Linux, PyPI's torch brings CUDA. So the CPU build is sought first: on pip's own indexes, and then on PyTorch's.
.venv/.package: pyproject.toml setup.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Run make with PYTHON set to Python 3.11 or newer.")'
	@echo "Installing shardflow and its dependencies into .venv. This happens once, and takes a minute or two."
	$(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! $(BIN)/python -m pip show --quiet torch 2>/dev/null; then \
	  echo "Installing torch without CUDA, which shardflow does not use."; \
	  $(CPU_TORCH) 2>/dev/null || $(CPU_TORCH) --index-url $(TORCH_INDEX) --retries 1 --timeout 15 2>/dev/null || \
	  echo "That build could not be fetched from $(TORCH_INDEX), so the usual one is installed, with about 3 GB of CUDA."; \
	fi
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.package
	$(INSTALL) --editable '.[dev]'
	@touch $@

.venv/.oracle: .venv/.dev
	$(INSTALL) setuptools wheel ninja
	DS_BUILD_OPS=0 $(INSTALL) --no-build-isolation deepspeed
	@$(COMPILE)
	@touch $@

# Megatron-Core, torchtitan and verl, for tests/oracle. Their own requirements would replace transformers and torch.
.venv/.trainers: .venv/.oracle
	$(INSTALL) --no-deps --ignore-requires-python megatron-core torchtitan spmd_types verl torchdata 'datasets<4.8' tensordict
	$(INSTALL) --no-warn-conflicts codetiming einops multiprocess omegaconf orjson pandas pillow pyarrow pyvers ray tensorboard tyro xxhash
	@$(COMPILE)
	@touch $@

.tools/paddle/.installed:
	$(PYTHON) -m venv .tools/paddle
	.tools/paddle/bin/python -m pip install --quiet paddlepaddle==3.3.1 setuptools
	@touch $@

.tools/hta/.installed:
	$(PYTHON) -m venv .tools/hta
	.tools/hta/bin/python -m pip install --quiet numpy networkx pandas plotly pydot psutil pyyaml
	.tools/hta/bin/python -m pip install --quiet --no-deps HolisticTraceAnalysis==0.5.0
	@touch $@

# Installs the program $(1) from conda-forge's package $(2), unless it is there already.
define from_conda
	@for conda in micromamba mamba conda; do \
	  if [ ! -x .tools/$(1)/bin/$(1) ] && ! command -v $(1) >/dev/null && command -v $$conda >/dev/null; then \
	    $$conda create --quiet --yes --prefix "$(CURDIR)/.tools/$(1)" --override-channels -c conda-forge $(2) || true; \
	  fi; \
	done
endef

rclone:
	$(call from_conda,rclone,rclone)

# Debian keeps its PostgreSQL off the PATH.
postgres:
ifeq ($(wildcard /usr/lib/postgresql/*/bin/postgres),)
	$(call from_conda,postgres,postgresql)
endif

s3-server: .venv/.dev
	$(call from_conda,minio,minio-server)
	@if [ ! -x .tools/minio/bin/minio ] && ! command -v minio >/dev/null; then \
	  echo "MinIO could not be installed (it needs micromamba, mamba or conda), so the S3 tests will use moto."; \
	  $(INSTALL) 'moto[server]'; \
	fi

azurite:
	@if ! command -v npm >/dev/null; then echo "Azurite needs npm, so the Azure tests will be skipped."; \
	elif [ ! -x .tools/azurite/node_modules/.bin/azurite-blob ]; then \
	  npm install --silent --no-audit --no-fund --prefix .tools/azurite azurite@3.37.0; \
	fi

clean:
	rm -rf .venv .tools build dist shardflow-demo *.egg-info
