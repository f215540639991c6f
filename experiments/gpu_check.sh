#!/bin/bash
# On a machine with one GPU: runs the kernel and reference tests, trains every default config, and runs the benchmark.
# Arguments go to the benchmark:  bash experiments/gpu_check.sh --fairseq-python PATH --units DIR
# REHEARSE=1 does all of it without a GPU, with a benchmark small enough for a CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false # several processes share the GPU
if [ -z "${REHEARSE:-}" ]; then
    python -c 'import jax, sys; sys.exit(None if jax.default_backend() == "gpu" else "JAX sees no GPU: install the cuda extra.")'
    cases=(--suite gpu)
else
    cases=(--suite cpu --only train sample)
fi
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
status=0

# Nearly all of this is compiling, so it runs side by side. The benchmark then has the GPU to itself.
python -m pytest -q -n auto --maxprocesses 4 -k 'not splash' tests/models tests/tasks/test_reference.py &
started=($!)
for config in dgslm translation speech_to_text speech_to_unit text_to_unit g2p; do
    python -m unitjax.train --config=$config --workdir="$runs/$config" --config.train.max_update=20 >"$runs/$config.log" 2>&1 ||
        { cat "$runs/$config.log"; exit 1; } &
    started+=($!)
done
for job in "${started[@]}"; do
    wait "$job" || status=1
done
grep -H validation "$runs"/*.log || status=1

python -m experiments.benchmark "${cases[@]}" --rounds 1 "$@"
exit "$status"
