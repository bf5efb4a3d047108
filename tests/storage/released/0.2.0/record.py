"""Write this directory's fixtures. Run it here, with a checkout of commit f40ea52 and its tests on PYTHONPATH."""

import io
import json
import shlex
from contextlib import redirect_stdout
from importlib.resources import files
from pathlib import Path
from unittest import mock

import tiny
import transformers
from lmppl.models.neural.run import NeuralRun

import lmppl
from lmppl.cli import main

JOBS = json.loads(Path("jobs.json").read_text())
SAMPLES = ("train.txt", "test.txt", "sentences.jsonl")
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def run_command(command, expected_status=0):
    with mock.patch("sys.argv", ["lmppl", *shlex.split(command)]), redirect_stdout(io.StringIO()) as stdout:
        try:
            main()
        except SystemExit as stop:
            assert (stop.code or 0) == expected_status, command
    return stdout.getvalue()


def write_records(path, records):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_checkpoints():
    tiny.VOCABULARY = 300
    shape = {"vocab_size": 300, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    seq2seq = {"decoder_start_token_id": 0, "pad_token_id": 0, "d_kv": 4, "d_ff": 16, "num_decoder_layers": 1}
    models = {
        "causal": tiny.model(**shape, tie_word_embeddings=True),
        "reference": tiny.model(seed=1, **shape, tie_word_embeddings=True),
        "masked": tiny.model("bert", auto=transformers.AutoModelForMaskedLM, pad_token_id=0, **shape),
        "seq2seq": tiny.model("t5", auto=transformers.AutoModelForSeq2SeqLM, **shape, **seq2seq),
    }
    tokenizers = {
        "masked": tiny.tokenizer("<s> $A <|endoftext|>", mask_token="<mask>"),
        "seq2seq": tiny.tokenizer("$A <|endoftext|>"),
    }
    for name, model in models.items():
        model.save_pretrained(name)
        tokenizers.get(name, tiny.tokenizer(chat_template=CHAT_TEMPLATE)).save_pretrained(name)


def write_data():
    for name in SAMPLES:
        Path(name).write_bytes(files("lmppl").joinpath("samples", name).read_bytes())
    sentences = tiny.SENTENCES
    pairs = list(zip(sentences[0:8:2], sentences[1:8:2], strict=True))
    write_records("questions.jsonl", ({"question": first, "answer": second} for first, second in pairs))
    write_records(
        "conversations.jsonl",
        (
            {"messages": [{"role": "user", "content": first}, {"role": "assistant", "content": second}]}
            for first, second in pairs
        ),
    )
    token_ids = tiny.tokenizer()(sentences[:4]).input_ids
    write_records(
        "token_ids.jsonl", ({"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in token_ids)
    )
    for index in range(3):
        write_records(f"corpus/{index}.jsonl", ({"text": text} for text in sentences[index:12:3]))


def write_baselines():
    lmppl.train("ngram:2", "train.txt", "bigram.arpa", lines=True, vocab_size=60)
    lmppl.train("ngram:3", "train.txt", "words.lmppl", lines=True, vocab_size=100)
    lmppl.train("ngram:2", "train.txt", "subwords.lmppl", lines=True, tokenizer="causal")
    lmppl.train("lda:2", "train.txt", "topics.lmppl", lines=True, passes=3, vocab_size=100)


def write_interrupted_run():
    """Interrupt the run after two batches of the last shard."""
    score, chunks = NeuralRun.score, []

    def score_until_interrupted(run, chunk):
        chunks.append(chunk)
        for index, scores in enumerate(score(run, chunk)):
            if len(chunks) == 3 and index == 2:
                raise KeyboardInterrupt
            yield scores

    with mock.patch.object(NeuralRun, "score", score_until_interrupted):
        run_command(f"{JOBS['interrupted']} --batch-tokens 64 -o interrupted", expected_status=130)


def record_job(command):
    totals_command, _, unit = command.partition(" --per ")
    rows = run_command(f"{totals_command} --per {unit or 'document'} --json").splitlines()
    results = [] if unit else json.loads(run_command(f"{command} --json"))["results"]
    return {"results": results, "rows": list(map(json.loads, rows))}


if __name__ == "__main__":
    write_checkpoints()
    write_data()
    write_baselines()
    lines = [f"{json.dumps(name)}: {json.dumps(record_job(command))}" for name, command in JOBS.items()]
    Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    run_command(f"{JOBS['output']} -o output")
    write_interrupted_run()
    run_command("filter corpus -m words.lmppl -o filtered --lowest 0.5")
    for name in SAMPLES:
        Path(name).unlink()
