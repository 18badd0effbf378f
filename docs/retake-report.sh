#!/usr/bin/env bash
# Retakes docs/report.png from a new run of the README's first command. It needs Chromium.
# PYTHON names an interpreter that has secure-dbfed installed.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT

"${PYTHON:-.venv/bin/python}" -m secure_dbfed train --dp-epsilon 8 --out "$scratch/run" >/dev/null
# Chromium refuses to start as root with its sandbox. The page has no script and fetches nothing.
chromium --headless --no-sandbox --hide-scrollbars --user-data-dir="$scratch/profile" \
  --window-size=1000,850 --screenshot="$PWD/docs/report.png" "file://$scratch/run/report.html"
