# BLiMP's minimal pairs as lm-eval scores them, with the accuracy of each paradigm.
# To use a local copy of its JSON Lines files: lmppl run configs/blimp.yaml 'data=blimp/data/*.jsonl'
models: [openai-community/gpt2]
data:
  - {name: BLiMP, data: "hf://datasets/nyu-mll/blimp/*/train-*.parquet"}
choices: [sentence_good, sentence_bad]
separator: " "  # lm-eval puts a space before each sentence; remove this to score the sentences as they are
group_by: UID
protocol: lm-eval
output: ../results/blimp
