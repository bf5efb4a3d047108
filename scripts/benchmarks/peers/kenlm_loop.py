"""Filtering as people write it, with the kenlm module: MODEL DATA OUTPUT THRESHOLD. It prints how many it kept."""

import json
import math
import sys

import kenlm

model, kept = kenlm.Model(sys.argv[1]), 0
with open(sys.argv[2], encoding="utf-8") as lines, open(sys.argv[3], "w", encoding="utf-8") as out:
    for record in map(json.loads, lines):
        sentences = record["text"].split("\n")
        log10, tokens = sum(map(model.score, sentences)), len(record["text"].split()) + len(sentences)
        record |= {
            "perplexity": 10 ** (-log10 / tokens),
            "log_likelihood": log10 * math.log(10),
            "tokens": tokens,
        }
        if record["perplexity"] <= float(sys.argv[4]):
            kept += 1
            out.write(json.dumps(record, ensure_ascii=False) + "\n")
print(kept)
