#!/usr/bin/env bash
# Every CUDA check and timing. It downloads GPT-2 base, and uses random weights for the other models.
#   tests/benchmarks/gpu.sh [FEATURES TABLE]    With a test table, it also compares the accuracy of fp16 and fp32.
set -uo pipefail
export PYTHONPATH=$(dirname "$0")/../..${PYTHONPATH:+:$PYTHONPATH}
status=0
run_module() { echo "== $*"; python -m "$@" || status=1; }

run_module compro_cli inspect
run_module pytest -q -n 0 "$(dirname "$0")/../engine/test_beam_search.py" -k cuda
run_module tests.benchmarks.host --device cuda --rows 40000
for size in base large; do
    run_module tests.benchmarks.speed --device cuda --size $size --random-weights
done
run_module tests.benchmarks.extraction --device cuda --random-weights
run_module tests.benchmarks.training --device cuda
if [ $# = 2 ]; then
    for precision in fp32 fp16; do
        run_module tests.benchmarks.quality "$1" "$2" --device cuda --precision $precision --only all
    done
fi
exit $status
