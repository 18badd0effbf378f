#!/usr/bin/env bash
# The GPU checks, in ten minutes at most: the CUDA tests, speed, and ResNet-34 trained on UTKFace.
#
#   benchmarks/offline_gpu.sh pack UTKFACE     where pip works: fills .offline with wheels and faces
#   benchmarks/offline_gpu.sh run              on the GPU machine, which needs no network
#   benchmarks/offline_gpu.sh rehearse         the same steps on the CPU, with tiny sizes
#   benchmarks/offline_gpu.sh check UTKFACE    the same steps where all is installed already
#
# PYTHON names the interpreter. For pack, PYTHON_VERSION is that of the GPU machine (3.12).
# The log and the runs' reports are kept in OUT, which is runs/gpu unless you set it.
set -euo pipefail
faces="${2:+$(realpath "$2")}"
cd "$(dirname "$0")/.."

readonly bundle=.offline most_bytes=$((64 * 1024 * 1024)) most_seconds=570
failed=()

pack() {
  local python="${PYTHON:-.venv/bin/python}" wanted pinned
  # What a machine with PyTorch and the scientific stack tends to lack, in the versions used here.
  wanted='annotated.types|cffi|chardet|clevercsv|cryptography|et.xmlfile|fairlearn|mslex|opacus'
  wanted+='|openpyxl|platformdirs|pycparser|pydantic|pydantic.core|randomgen|tenseal|timm|tomli.w'
  wanted+='|typing.extensions|typing.inspection|lazy.loader|execnet|pytest.xdist'
  mapfile -t pinned < <("$python" -m pip list --format freeze | grep -iE "^($wanted)==")
  rm -rf "$bundle"
  "$python" -m pip download --quiet --no-deps --only-binary :all: \
    --python-version "${PYTHON_VERSION:-3.12}" \
    --platform={manylinux_2_28,manylinux_2_27,manylinux_2_17,manylinux2014}_x86_64 \
    --dest "$bundle" "${pinned[@]}"
  "$python" -m pip wheel --quiet --no-deps --wheel-dir "$bundle" .
  "$python" benchmarks/pack_faces.py "$faces" "$bundle/faces.tar.gz" $((most_bytes - $(size)))
  echo "The checkout and $bundle have $(size) bytes together, of $most_bytes."
}

size() {
  { git ls-files -z --cached --others --exclude-standard && printf '%s\0' "$bundle"; } |
    du --bytes --total --files0-from=- | tail -n 1 | cut -f 1
}

# A step that fails or runs out of time is noted, and the later ones still run.
# It is stopped as by Ctrl-C, after which pytest still names the tests that failed.
step() {
  local name="$1" seconds=$(($2 < most_seconds - SECONDS ? $2 : most_seconds - SECONDS))
  local start=$SECONDS
  seconds=$((seconds > 1 ? seconds : 1))
  [ "$device" = cuda ] || seconds=0 # no limit, since a CPU may be slow even at tiny sizes
  shift 2
  echo "== $name, from second $SECONDS"
  timeout --signal INT --kill-after 10 $seconds "$@" || failed+=("$name (status $?)")
  echo "== $name took $((SECONDS - start)) seconds"
}

check() {
  local device="$1" small=() large=(--image-size 96 --batch-size 128 --steps 10) tests
  local only=(--verbose --numprocesses auto --maxprocesses 8) whole=(--rounds 100 --batch-size 64) privacy
  echo "device = '$device'" >"$scratch/settings.toml"
  if [ "$device" = cpu ]; then
    small=(--image-size 16 --batch-size 4 --steps 1 --repeats 1)
    large=("${small[@]}")
    only=(--collect-only -q) # importing the tests shows any package that is missing
    whole=(--rounds 2 --batch-size 4 --image-size 16 --clients 2)
    printf 'rounds = 1\nlocal_epochs = 1\nimage_size = 16\n' >>"$scratch/settings.toml"
  else
    # Without a GPU the tests would skip, and so seem to pass.
    "$python" -c 'from secure_dbfed.models.devices import choose_device; choose_device("cuda")'
  fi
  # Only these files are imported, since others need packages that the bundle has no room for.
  mapfile -t tests < <(grep -rlE --include 'test_*.py' 'mark\.cuda|[( ]device[,)]' tests)
  step tests 150 env OMP_NUM_THREADS=2 "$python" -m pytest -m cuda -p no:cacheprovider \
    "${only[@]}" "${tests[@]}"
  step speed 90 "$python" benchmarks/speed.py --device "$device" --only steps "${small[@]}"
  step "speed of ResNet-34" 60 "$python" benchmarks/speed.py --device "$device" --only steps \
    --models resnet34 "${large[@]}"
  for privacy in with without; do
    local epsilon=() run="$scratch/resnet34-$privacy-dp"
    [ $privacy = without ] || epsilon=(--dp-epsilon 8)
    step "ResNet-34 trained whole, $privacy DP" 90 "$python" -m secure_dbfed train \
      --dataset utkface --data "$faces" --model resnet34 --local-steps 1 --device "$device" \
      "${whole[@]}" "${epsilon[@]}" --out "$run"
    [ ! -f "$run/report.json" ] || cp "$run/report.json" "$out/${run##*/}.json"
  done
  step "ResNet-34 on UTKFace" $most_seconds "$python" benchmarks/paper_table.py --utkface "$faces" \
    --methods dbfed fedavg --seeds 1 --config "$scratch/settings.toml" --out "$scratch/runs"
  echo "== Done after $SECONDS seconds. Failed or out of time: ${failed[*]:-nothing}."
  [ ${#failed[@]} -eq 0 ]
}

logged() {
  mkdir -p "$out"
  "$@" 2>&1 | tee -a "$out/gpu.log"
}

unpack() {
  faces="$scratch/faces"
  mkdir "$faces"
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$scratch/packages" \
    "$bundle"/*.whl
  tar --extract --file "$bundle/faces.tar.gz" --directory "$faces"
  PYTHONPATH+=":$scratch/packages"
}

scratch="$(mktemp -d)" python="${PYTHON:-python3}" out="${OUT:-runs/gpu}"
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH="$PWD" PYTHONUNBUFFERED=1 SECURE_DBFED_CACHE="$scratch/cache" HF_HUB_OFFLINE=1

case "${1:-}:${faces:+faces}" in
pack:faces) pack ;;
check:faces) logged check cuda ;;
run:)
  unpack
  logged check cuda
  ;;
rehearse:)
  unpack
  find "$faces" -type f | sort | awk 'NR % 40' | xargs -r -d '\n' rm # one face in forty is enough
  logged check cpu
  ;;
*)
  sed -n '2,10s/^# \?//p' benchmarks/offline_gpu.sh
  exit 2
  ;;
esac
