#!/usr/bin/env bash
# A wheel, and the last commit by its git URL, each in a new environment outside the checkout and without extras.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

"${PYTHON:-python3}" -m pip wheel --quiet --no-deps "$checkout"
for source in "$PWD"/rollgrove-*.whl "git+file://$checkout"; do
  rm -rf venv run
  "${PYTHON:-python3}" -m venv venv
  venv/bin/python -m pip install --quiet -c "$checkout/constraints.txt" "$source"
  venv/bin/rollgrove doctor
  venv/bin/rollgrove train arithmetic output=run "$@"
  venv/bin/rollgrove report run -o again.html
  grep -q uPlot again.html
  for feature in train.workers=2 model.lora.quantize=true data.train=reasoning-gym:gcd episode.mcp_servers=server \
    log.trackers={tensorboard,wandb,mlflow,trackio}; do
    (venv/bin/rollgrove plan arithmetic "$feature" 2>&1 || true) | grep "pip install"
  done
done
