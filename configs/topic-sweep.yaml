# How many topics? A line is a document. The sweep adds the unigram and uniform baselines on the same words.
models: ["lda:2,4,8,16"]
data:
  - {name: sample, data: ../lmppl/samples/test.txt}
train: ../lmppl/samples/train.txt
stop_words: english
output: ../results/topic-sweep
