#!/bin/bash
# On a machine with one GPU: checks the kernels against float32, runs the reference tests, and runs the benchmark.
# Arguments go to the benchmark:  bash experiments/gpu_check.sh --fairseq-python PATH --units DIR
set -euo pipefail
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false # several processes share the GPU
python -c 'import jax, sys; sys.exit(None if jax.default_backend() == "gpu" else "JAX sees no GPU: install the cuda extra.")'
status=0
python -m pytest -q -n 4 -k 'not splash' tests/models tests/tasks/test_reference.py || status=$?
python -m experiments.benchmark --suite gpu --rounds 1 "$@"
exit "$status"
