"""lm-eval's own `hf` model, as the reference for lmppl's implementations of its rules."""

import pytest
import tiny

CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "[{{ message.role }}{{ marker }}] {{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
TOKENIZER_OPTIONS = {
    "only EOS": {},
    "declares BOS": {"bos_token": "<s>"},
    "adds BOS": {"template": "<s> $A", "bos_token": "<s>"},
}
PAIRS = [
    ("The river", " is deep."),
    ("The river", " is"),
    ("The river ", "is deep."),
    ("Question: rain?\nAnswer:\n\n", "The rain."),
    ("The rive", "r is deep."),  # a token spans the boundary
    ("<s>The river", " is deep."),
    ("A cat: 猫", " 猫 sat.<|endoftext|>"),
    ("", "The river is deep."),
    ("", "<s>The river"),
    ("", "<|endoftext|>The river"),
    *((tiny.TEST[:length].rstrip() + ".", " The river is deep and wide.") for length in range(60, 300, 7)),
]


def create_tokenizer(kind):
    return tiny.create_tokenizer(chat_template=CHAT_TEMPLATE, **TOKENIZER_OPTIONS[kind])


def create_hf_model(model, tokenizer=None, **options):
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    # Its cache reads the wrong positions if two requests split the same tokens at different offsets.
    return huggingface.HFLM(model, tokenizer=tokenizer, logits_cache=False, **options)


def create_requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, values, index) for index, values in enumerate(arguments)]
