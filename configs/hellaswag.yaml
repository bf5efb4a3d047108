# HellaSwag, zero-shot, as lm-eval scores it. The usual metric is choice_accuracy_norm.
# To use a local copy: lmppl run configs/hellaswag.yaml data=hellaswag_val.jsonl
models: [openai-community/gpt2]
data:
  - {data: Rowan/hellaswag, split: validation}
preprocess: hellaswag
context_column: ctx
separator: " "
choices: endings
label_column: label
protocol: lm-eval
output: ../results/hellaswag
