# A shorter stride gives each token more context, and costs more.
models: [distilbert/distilgpt2]
data:
  - {name: sample, data: ../lmppl/samples/train.txt}
window: 256
stride: [32, 64, 128, 256]
output: ../results/stride-sweep
