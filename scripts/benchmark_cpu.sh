#!/usr/bin/env bash
# Print the CPU tables of docs/benchmarks.md. That page lists the files of DIRECTORY.
#
#     scripts/benchmark_cpu.sh DIRECTORY [SUITE...]
set -uo pipefail
script="$(cd "$(dirname "$0")" && pwd)/benchmark.py" python="${PYTHON:-python3}" suites=" ${*:2} " status=0
cd "$1" || exit 2

run_suite() {
    [[ $suites == "  " || $suites == *" $1 "* ]] || return 0
    printf '\n%s\n\n' "$*"
    "$python" "$script" "$@" || status=1
}

run_suite causal --rounds 2 --tokens 2048 --text wiki.test.raw --sentences sst2.txt \
    --pairs blimp/anaphor_gender_agreement.jsonl --only disjoint sentences pairs endings
run_suite harness --rounds 1 --data . --limit 12
run_suite fixed --rounds 2 --text wiki.test.raw --chars 10000
run_suite packing --text wiki.test.raw wiki.valid.raw ptb.train.txt tinyshakespeare.txt
run_suite ngram 5gram.arpa 5gram.bin --rounds 1 --data records.jsonl
run_suite ngram 5gram.arpa
run_suite filtering --text ptb.valid.txt --records 400000 1600000
run_suite token_files --rounds 1 --text wiki.test.raw --directory shards --megabytes 100 --formats megatron datatrove eos
run_suite shards --text wiki.test.raw --train wiki.valid.raw --megabytes 20
run_suite interrupts --rounds 1 --text wiki.test.raw --words words.txt
run_suite features --rounds 1 --text text.txt --words text.txt --sentences en_pud.txt --chats conversations.jsonl \
    --counts ap.dat --gguf model.gguf
for policy in int8-head mixed-bfloat16; do
    run_suite precision --emulate $policy --tokens 4096 --text wiki.test.raw code.txt zh_gsdsimp_test.txt
done
exit $status
