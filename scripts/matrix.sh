#!/usr/bin/env bash
# Runs the suite on each supported torch, and on the oldest and newest Python, and without the GIL.
#
#   scripts/matrix.sh [pytest arguments]
#
# MATRIX selects rows by torch or Python ("2.9 3.14t"); MATRIX_DIR is where the environments are kept.
set -euo pipefail
cd "$(dirname "$0")/.."

# torch, Python, and where torch comes from. conda-forge keeps headers under the prefix and PyPI's
# wheel is a CUDA build, so the rows cover the layouts that users have. "newest" is whatever PyPI
# has on the day of the run.
rows=(
  "2.9 3.10 conda"
  "2.10 3.14 conda"
  "2.11 3.12 pypi"
  "2.13 3.12 conda"
  "2.14 3.13 conda"
  "newest 3.13 pypi"
  "2.13 3.14t pypi"
)
root=${MATRIX_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/fastclone-matrix}

create() {
  local prefix=$1 torch=$2 python=$3 origin=$4
  local packages=("python=$python" pip)
  [[ $python == *t ]] && packages=("python-freethreading=${python%t}" pip)
  [[ $origin == conda ]] && packages+=("pytorch=$torch.*=cpu_*")
  micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "${packages[@]}"
}

install_fastclone() {
  local python=$1 version=$2
  if [[ $version == *t ]]; then
    # safetensors has no wheel for a free-threaded Python, and pip cannot leave a package out.
    "$python" -m pip install --quiet uv &&
      "$python" -m uv pip install --quiet --python "$python" --excludes <(echo safetensors) \
        --editable ".[test]"
  else
    "$python" -m pip install --quiet --editable ".[test]"
  fi
}

# Installs the row's torch from PyPI, or moves it on to the latest release that fits the row.
update_torch() {
  local python=$1 torch=$2
  local requirement="torch==$torch.*"
  [[ $torch == newest ]] && requirement=torch
  "$python" -m uv pip install --quiet --python "$python" --upgrade-package torch "$requirement"
}

run() {
  local torch=$1 python=$2 origin=$3
  local prefix=$root/torch$torch-py$python
  shift 3
  if [[ ! -e $prefix/.created ]]; then
    create "$prefix" "$torch" "$python" "$origin" && touch "$prefix/.created" || return
  fi
  # Every time, because the environment may last have served another checkout.
  install_fastclone "$prefix/bin/python" "$python" || return
  if [[ $origin == pypi ]]; then
    update_torch "$prefix/bin/python" "$torch" || return
  fi
  local settings=(FASTCLONE_REQUIRE_NATIVE=1)
  # torch's optimizers import triton, which would turn the GIL on for the tests that follow.
  [[ $python == *t ]] && settings+=(PYTHON_GIL=0)
  "$prefix/bin/python" -m fastclone build &&
    env "${settings[@]}" "$prefix/bin/python" -m pytest "$@"
}

status=0
summary=()
for row in "${rows[@]}"; do
  read -r torch python origin <<<"$row"
  [[ -z ${MATRIX:-} || " $MATRIX " == *" $torch "* || " $MATRIX " == *" $python "* ]] || continue
  name="torch $torch ($origin), Python $python"
  echo "== $name"
  if run "$torch" "$python" "$origin" "$@"; then
    summary+=("passed  $name")
  else
    summary+=("FAILED  $name")
    status=1
  fi
done
if ((${#summary[@]} == 0)); then
  echo "MATRIX='$MATRIX' selects no row" >&2
  exit 2
fi
printf '%s\n' "${summary[@]}"
exit $status
