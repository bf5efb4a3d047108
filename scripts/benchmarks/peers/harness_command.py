"""lm-eval's model on one text file, as a whole command without its task machinery: CHECKPOINT TEXT WINDOW DEVICE."""

import sys
from pathlib import Path

import torch
import transformers

from benchmarks.peers.neural import create_harness_run

BATCH_SIZE = 8

if __name__ == "__main__":
    checkpoint, text_path, window, device = sys.argv[1:]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.bfloat16, device_map=device
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    print(
        create_harness_run(
            model, tokenizer, BATCH_SIZE, int(window), True, [Path(text_path).read_text("utf-8")]
        )()
    )
