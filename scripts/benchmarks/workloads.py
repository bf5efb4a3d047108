"""Long documents, sentences, paragraphs and few-shot prompts, all cut from one text."""

import random
import re
from importlib.resources import files
from itertools import accumulate, takewhile
from typing import Any


class Workloads:
    """Each method returns about `token_count` tokens, or all that the text has. No two records are equal."""

    def __init__(self, text: str, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.paragraphs = list(dict.fromkeys(line.strip() for line in text.splitlines() if len(line) > 100))
        sentences = (item for line in self.paragraphs for item in re.split(r"(?<=\.) ", line))
        self.sentences = list(dict.fromkeys(item for item in sentences if 20 < len(item) < 400))

    def create_documents(self, token_count: int, length: int) -> list[str]:
        """Join random paragraphs into documents of just under `length` tokens, so that no window is shared."""
        generator, encoded, documents = random.Random(0), self.tokenizer(self.paragraphs).input_ids, []
        for number in range(max(1, token_count // length)):
            ids = self.tokenizer.encode(f"{number}\n")
            while len(ids) < length:
                ids += generator.choice(encoded) + self.tokenizer.encode("\n")
            documents.append(self.tokenizer.decode(ids[: length - 8]))
        return documents

    def select_records(self, texts: list[str], token_count: int) -> list[str]:
        totals = accumulate(map(len, self.tokenizer(texts).input_ids))
        return texts[: len(list(takewhile(lambda total: total <= token_count, totals)))]

    def create_few_shot_pairs(self, question_count: int, preamble_length: int) -> list[tuple[str, str]]:
        """Return contexts and endings: one preamble, then a question of one sentence with four endings."""
        preamble = self.create_documents(0, preamble_length)[0].rstrip()
        generator = random.Random(1)
        return [
            (f"{preamble}\n{question}", " " + " ".join(ending.split()[:12]))
            for question in generator.sample(self.sentences, question_count)
            for ending in generator.sample(self.sentences, 4)
        ]


def generate_text(word_count: int = 500_000) -> str:
    """Return paragraphs of random words from the bundled sample, for a machine that has no corpus."""
    generator, words = (
        random.Random(0),
        re.findall(r"\w+", files("lmppl").joinpath("samples/train.txt").read_text("utf-8")),
    )
    sentences = [
        " ".join(generator.choices(words, k=generator.randint(6, 40))) + "." for _ in range(word_count // 23)
    ]
    return "".join(sentence + generator.choice("    \n") for sentence in sentences)
