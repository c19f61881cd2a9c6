# Each target does its own set-up, in .venv and .tools. It needs Python 3.11 or newer.
PYTHON ?= python3
BENCH_DIR ?= .tools/bench

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
MINIO := .tools/minio/bin/minio
# DeepSpeed looks for ninja on the PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-slow test-install lint bench s3-server clean

demo: .venv/.package
	$(BIN)/shardflow demo shardflow-demo

test: .venv/.oracle s3-server
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# Every real checkpoint resumed in DeepSpeed at six sizes and stages, and files over 4 GiB. It needs a C++ compiler.
test-slow: .venv/.oracle s3-server .tools/paddle/.installed
	$(BIN)/python -m pytest -m slow

test-install: .venv/.package
	bash tests/install.sh

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: .venv/.oracle s3-server
	$(BIN)/python -m benchmarks.local_export "$(BENCH_DIR)"
	$(BIN)/python -m benchmarks.bucket_to_bucket "$(BENCH_DIR)"

.venv/.package: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Run make with PYTHON set to Python 3.11 or newer.")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.package
	$(INSTALL) --editable '.[dev]'
	@touch $@

.venv/.oracle: .venv/.dev
	$(INSTALL) setuptools wheel ninja
	DS_BUILD_OPS=0 $(INSTALL) --no-build-isolation deepspeed
	@touch $@

.tools/paddle/.installed:
	$(PYTHON) -m venv .tools/paddle
	.tools/paddle/bin/python -m pip install --quiet paddlepaddle==3.3.1 setuptools
	@touch $@

s3-server: .venv/.dev
	@for conda in micromamba mamba conda; do \
	  if [ ! -x $(MINIO) ] && ! command -v minio >/dev/null && command -v $$conda >/dev/null; then \
	    $$conda create --quiet --yes --prefix "$(CURDIR)/.tools/minio" --override-channels -c conda-forge minio-server || true; \
	  fi; \
	done; \
	if [ ! -x $(MINIO) ] && ! command -v minio >/dev/null; then \
	  echo "MinIO could not be installed (it needs micromamba, mamba or conda), so the S3 tests will use moto."; \
	  $(INSTALL) 'moto[server]'; \
	fi

clean:
	rm -rf .venv .tools build dist shardflow-demo *.egg-info
