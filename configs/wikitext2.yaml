# GPT-2 on WikiText-2 from the Hub, by lmppl's own protocol.
models: [openai-community/gpt2]
data:
  - {data: Salesforce/wikitext, subset: wikitext-2-raw-v1, split: test, join: ""}
output: ../results/wikitext2
