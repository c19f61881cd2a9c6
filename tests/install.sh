#!/usr/bin/env bash
# Installs the last commit into a new environment, from a wheel and from a git URL, and uses it outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PREFECT_API_URL PYTHONPATH
export PREFECT_HOME="$work/prefect" DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false

"$checkout/.venv/bin/python" -m venv env
git clone --quiet "$checkout" clone
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./clone
rm -rf clone

for package in wheels/shardflow-*.whl "git+file://${checkout// /%20}"; do
  echo "Installing $package"
  env/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$package"
  env/bin/shardflow demo
  env/bin/shardflow reshape "$checkout/tests/data/checkpoints/z3_bf16_dp4_subgroups/checkpoint" out --dp 3
  env/bin/python - <<'PYTHON'
import importlib.resources
import importlib.util

import shardflow

assert "site-packages" in shardflow.__file__, shardflow.__file__
assert shardflow.inspect("out").topology.dp == 3
assert (importlib.resources.files("shardflow") / "configs" / "param_groups.json").is_file()
for name in ("flows", "tasks", "configs", "deepspeed"):
    assert importlib.util.find_spec(name) is None, f"{name} is installed as a top-level name"
PYTHON
  env/bin/pip uninstall --quiet --yes shardflow
  rm -r out
done
