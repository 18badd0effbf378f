#!/usr/bin/env bash
# The GPU checks, for a machine that has Python 3.12, PyTorch and its usual company, and no network.
#
#   benchmarks/offline_gpu.sh pack          where pip works: fills .wheels, to take along
#   benchmarks/offline_gpu.sh run [ARGS]    there: the CUDA tests and the speed benchmark, and with
#                                           arguments benchmarks/paper_table.py instead
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-}" in
pack)
  # The versions in .venv, which are known to fit together.
  wanted='annotated.types|chardet|clevercsv|et.xmlfile|fairlearn|opacus|openpyxl|platformdirs'
  wanted+='|pydantic|pydantic.core|randomgen|tenseal|tomli.w|typing.inspection'
  mapfile -t pinned < <(.venv/bin/pip freeze | grep -iE "^($wanted)==")
  rm -rf .wheels
  .venv/bin/pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
    --platform={manylinux_2_28,manylinux_2_27,manylinux_2_17,manylinux2014}_x86_64 \
    --dest .wheels "${pinned[@]}"
  .venv/bin/pip wheel --quiet --no-deps --wheel-dir .wheels .
  du -sh .wheels
  ;;
run)
  shift
  packages="$(mktemp -d)"
  trap 'rm -rf "$packages"' EXIT
  python3 -m pip install --quiet --no-index --no-deps --target "$packages" .wheels/*.whl
  export PYTHONPATH="$PWD:$packages"
  if [ $# -gt 0 ]; then
    python3 benchmarks/paper_table.py "$@"
  else
    python3 -m pytest -m cuda
    python3 benchmarks/speed.py --device cuda
  fi
  ;;
*)
  sed -n '2,6s/^# \?//p' "$0"
  exit 2
  ;;
esac
