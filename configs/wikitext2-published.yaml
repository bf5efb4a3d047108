# Two published figures for GPT-2: perplexity 29.94, and word perplexity 37.37.
# To use a local copy: lmppl run configs/wikitext2-published.yaml data=wiki.test.raw
models:
  - {model: openai-community/gpt2, protocol: [hf, lm-eval-wikitext]}
data:
  - {data: Salesforce/wikitext, subset: wikitext-2-raw-v1, split: test}
stride: 1024
precision: exact
output: ../results/wikitext2-published
