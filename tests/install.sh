#!/usr/bin/env bash
# Installs the last commit into a new environment, from a wheel and from a git URL, and uses it outside the checkout.
# The wheel is built from a zip archive, in which symlinks are text files. One built from the sdist must be the same.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PREFECT_API_URL PYTHONPATH
export TMPDIR="$work" PREFECT_HOME="$work/prefect" DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false

"$checkout/.venv/bin/python" -m venv env
"$checkout/.venv/bin/python" "$checkout/tests/link_dependencies.py" env/lib/python*/site-packages
git -C "$checkout" archive --output "$work/archive.zip" HEAD -- . ':!tests'
env/bin/python -m zipfile --extract archive.zip unzipped
test -f unzipped/shardflow/flows
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./unzipped

git clone --quiet "$checkout" clone
env/bin/pip install --quiet --no-compile --target backend 'setuptools>=77'
build() {
  (cd "$2" && PYTHONPATH="$work/backend" "$work/env/bin/python" -c \
    "from setuptools import build_meta; build_meta.build_$1('$work/$3')" >/dev/null)
}
build sdist clone sdist
tar --extract --file sdist/shardflow-*.tar.gz --directory sdist
build wheel sdist/shardflow-*/ rebuilt

git -C clone ls-files shardflow flows tasks configs | grep -vxE 'shardflow/(flows|tasks|configs)' |
  sed -E 's,^(flows|tasks|configs)/,shardflow/&,' | sort >wanted
for wheel in {wheels,rebuilt}/shardflow-*.whl; do
  env/bin/python -c 'import sys, zipfile; print(*zipfile.ZipFile(sys.argv[1]).namelist(), sep="\n")' "$wheel" |
    grep -v '\.dist-info/' | sort | diff wanted -
done
rm -rf unzipped clone sdist

flows=--prefect
for package in wheels/shardflow-*.whl "git+file://${checkout// /%20}"; do
  echo "Installing $package"
  env/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$package"
  env/bin/shardflow demo "$flows"
  flows=--no-prefect # Starting a Prefect server takes most of the demo's time, and once shows that flows are installed.
  env/bin/shardflow reshape "$checkout/tests/data/checkpoints/z3_bf16_dp4_subgroups/checkpoint" out --dp 3
  env/bin/python - <<'PYTHON'
import importlib.resources
import importlib.util

import shardflow

for name in shardflow.__all__:
    getattr(shardflow, name)
assert "site-packages" in shardflow.__file__, shardflow.__file__
assert shardflow.inspect("out").topology.dp == 3
for path in ("configs/param_groups.json", "configs/rules/megatron.yaml", "configs/hf/llama.yaml",
             "configs/families/shared/blocks.yaml", "configs/namings/hub.yaml"):
    assert (importlib.resources.files("shardflow") / path).is_file(), path
for name in ("flows", "tasks", "configs", "deepspeed"):
    assert importlib.util.find_spec(name) is None, f"{name} is installed as a top-level name"
PYTHON
  env/bin/pip uninstall --quiet --yes shardflow
  rm -r out
done
