# ARC-Easy and ARC-Challenge, zero-shot, as lm-eval scores them.
# To use a local copy: lmppl run configs/arc.yaml data=arc_easy_test.parquet
models: [openai-community/gpt2]
data:
  - {name: ARC-Easy, data: allenai/ai2_arc, subset: ARC-Easy, split: test}
  - {name: ARC-Challenge, data: allenai/ai2_arc, subset: ARC-Challenge, split: test}
context_template: "Question: {question}\nAnswer:"
separator: " "
choices: choices
label_column: answerKey
protocol: lm-eval
output: ../results/arc
