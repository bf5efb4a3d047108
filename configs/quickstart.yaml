# Does a trigram fitted on Newton's Opticks improve GPT-2 when the two are mixed?
models: [openai-community/gpt2, "ngram:3", uniform]
data:
  - {name: Opticks, data: opticks/test.txt}
lines: true
train: opticks/train.txt
mix: opticks/dev.txt
base: 2
output: ../results/quickstart
