# Does a longer window lower the loss? Each window scores the same tokens, and is compared with the first.
# For your own model: lmppl run configs/window-sweep.yaml models=my-model data=books.jsonl 'window=[4096, 32768]'
models: [distilbert/distilgpt2]
data:
  - {name: Opticks, data: opticks/train.txt}
max_document_tokens: 8192
window: [32, 128, 512]
output: ../results/window-sweep
