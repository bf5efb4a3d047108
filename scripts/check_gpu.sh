#!/usr/bin/env bash
# The GPU benchmark under default settings, most valuable rows first, and the CUDA tests. It needs no network.
#
#     scripts/check_gpu.sh [TEXT...]    text with a paragraph on each line, such as WikiText's; default: random words
#
# The log and the profiles go to $OUT, or to results/gpu. Beside lmppl's dependencies, the tests need pytest,
# pytest-xdist and hypothesis. The peers are lm-eval and cut-cross-entropy, where they are installed.
set -uo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
python="${PYTHON:-python3}" output_directory="${OUT:-$root/results/gpu}" texts=("$@") status=0
mkdir -p "$output_directory"

# Each step is a process with a timeout in seconds, since a CUDA error or a hang would end all later ones.
# The timeouts add up to under ten minutes.
run_step() {
    timeout --kill-after 2 "$1" "$python" "${@:2}" 2>&1 | tee -a "$output_directory/log.txt" ||
        { echo "FAILED: ${*:2}"; status=1; }
}
run_benchmark() {
    run_step "$1" "$root/scripts/benchmark.py" gpu "${@:2}" --rounds 2 --output "$output_directory" --text "${texts[@]}"
}

run_benchmark 170 1b:long_text,sentences,paragraphs,few_shot,kernels,profile,outputs 135m:long_text,sentences,paragraphs,kernels,profile
run_step 70 -m pytest -q --tb=short -n auto --maxprocesses 12 --dist load "$root"/tests/models/neural/test_cuda*.py
run_benchmark 130 8b:long_text,kernels gemma3-1b:long_window,few_shot
run_benchmark 120 olmoe-7b:long_text gpt-oss-20b:long_text 1b:command
run_benchmark 90 qwen3.5-0.8b:long_text
exit $status
