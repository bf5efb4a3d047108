# The published figures for GPT-2: perplexity 40.06, accuracy 32.56%.
# To use a local copy: lmppl run configs/lambada.yaml data=lambada_test.jsonl
models: [openai-community/gpt2]
data:
  - {data: EleutherAI/lambada_openai, subset: default, split: test}
protocol: lambada
precision: exact
output: ../results/lambada
