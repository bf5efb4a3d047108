# Every checkpoint of a training run, in order of step. Run it again to score only the new ones.
# For your own run: lmppl run configs/checkpoint-sweep.yaml 'models=my-run/checkpoint-*' data=valid.jsonl
models: ["../checkpoints/checkpoint-*"]
data:
  - {name: sample, data: ../lmppl/samples/test.txt}
output: ../results/checkpoint-sweep
