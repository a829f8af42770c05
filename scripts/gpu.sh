#!/usr/bin/env bash
# Builds, benchmarks and tests on a GPU in under 8 minutes, with the python on PATH.
#
#   scripts/gpu.sh [benchmark arguments] -- tests
#
# Each step runs whether or not another has failed, and is stopped at its deadline. All output is
# kept in report.txt, and the figures in bench.json, in the folder that GPU_RESULTS names.
set -uo pipefail
cd "$(dirname "$0")/.."

# The seconds from the start by which the build, the benchmark and the tests must end, so each step
# gets the time that earlier ones left. One that ignores the interrupt is killed 5 seconds later.
read -r built measured tested <<<"${GPU_DEADLINES:-120 320 465}"
results=${GPU_RESULTS:-build/gpu}
export FASTCLONE_REQUIRE_NATIVE=1 PYTHONUNBUFFERED=1

options=()
while (($#)) && [[ $1 != -- ]]; do options+=("$1") && shift; done
(($#)) && shift

verdicts=() status=0
step() {
  local name=$1 left=$(($2 - SECONDS)) start=$SECONDS verdict
  shift 2
  printf '\n## %s\n\n' "$name"
  # An interrupt lets both the benchmark and pytest sum up what they have done.
  timeout --signal INT --kill-after 5 $((left > 0 ? left : 1)) python "$@" </dev/null
  case $? in
    0) verdict=passed ;;
    124 | 137) verdict="stopped at its deadline, or killed" status=1 ;;
    *) verdict=failed status=1 ;;
  esac
  verdicts+=("$name: $verdict, after $((SECONDS - start)) s")
}

mkdir -p "$results" && rm -f "$results/bench.json" || exit
{
  step Build "$built" -m fastclone build
  step Benchmark "$measured" -m bench --device cuda --json "$results/bench.json" "${options[@]}"
  step Tests "$tested" -m pytest -m gpu --continue-on-collection-errors --tb=short -ra "$@"
  printf '%s\n' "" "## Summary" "" "${verdicts[@]}" "Written to $results/report.txt"
  exit $status
} 2>&1 | tee "$results/report.txt"
