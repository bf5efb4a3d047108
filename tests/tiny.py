"""Small tokenizers and random models, made in memory."""

from functools import cache
from importlib.resources import files

import tokenizers
import torch
import transformers

import lmppl
from lmppl.tokenization.huggingface import HuggingFaceTokenizer

TRAIN = files("lmppl").joinpath("samples/train.txt").read_text("utf-8")
TEST = files("lmppl").joinpath("samples/test.txt").read_text("utf-8")
SENTENCES = [sentence.strip() + "." for sentence in TRAIN.replace("\n", " ").split(".") if sentence.strip()]
VOCABULARY = 700
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}


@cache
def _train_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<s>", "<mask>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([TRAIN], trainer)
    return backend.to_str()


def create_tokenizer(template=None, **options):
    backend = tokenizers.Tokenizer.from_str(_train_tokenizer())
    if template:
        specials = [("<|endoftext|>", 0), ("<s>", 1)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=specials)
    return transformers.TokenizersBackend(
        tokenizer_object=backend, **{"eos_token": "<|endoftext|>"} | options
    )


def create_model(model_type="llama", seed=0, auto=transformers.AutoModelForCausalLM, gain=0.25, **options):
    """Weights are far larger than at initialisation, or the logits would be too flat to show a fault."""
    torch.manual_seed(seed)
    shape = {name: value for name, value in (SHAPE | options).items() if value is not ...}
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **shape)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * gain)
    return model


def save_checkpoint(directory, model=None, **options):
    (model or create_model(**options)).save_pretrained(directory)
    create_tokenizer().save_pretrained(directory)
    return directory


def compute_token_scores(scorer, data, **settings):
    rows = lmppl.evaluate(scorer, data, per="token", **settings).rows
    return [row["log_likelihood"] for row in rows if row["log_likelihood"] is not None]


class Spy(lmppl.Scorer):
    """Keeps the windows that it is given. A token's score depends on it and on the token before."""

    def __init__(self, source=None):
        from lmppl.models.neural.loading.tokenizers import wrap_tokenizer

        self.tokenizer = (
            source
            if isinstance(source, HuggingFaceTokenizer)
            else wrap_tokenizer(source or create_tokenizer())
        )
        self.seen = []

    def identity(self):
        return {}

    def log_probs(self, inputs, targets):
        self.seen.append((inputs.tolist(), targets.tolist()))
        return -1 - (inputs[-len(targets) :] * 31 + targets) % 17 / 4
