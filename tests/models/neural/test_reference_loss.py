"""Less common checkpoints match the loss from their own forward pass."""

import io
import json
import math
import shutil
from importlib.resources import files

import peft
import pytest
import sentencepiece
import tiny
import torch
import transformers

import lmppl

SOURCE, TARGET = "the small boat waits near the bridge", "das kleine Boot wartet nahe der Brücke"
SEQ2SEQ = {"d_model": 32, "max_position_embeddings": 64} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}


def train_sentencepiece(path, text, size):
    model_buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*text.splitlines(), SOURCE, TARGET]),
        model_writer=model_buffer,
        vocab_size=size,
        character_coverage=1.0,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    path.write_bytes(model_buffer.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_proto=model_buffer.getvalue())
    return [model.id_to_piece(token) for token in range(len(model))]


def create_marian_setup(directory):
    source = train_sentencepiece(directory / "s.spm", tiny.TRAIN, 200)
    target = train_sentencepiece(directory / "t.spm", TARGET, 45)
    vocabulary = {piece: n for n, piece in enumerate(dict.fromkeys([*source, *target, "<pad>"]))}
    (directory / "v.json").write_text(json.dumps(vocabulary))
    tokenizer = transformers.MarianTokenizer(
        *(str(directory / name) for name in ("s.spm", "t.spm", "v.json"))
    )
    return "marian", tokenizer, {"decoder_start_token_id": tokenizer.pad_token_id}


def create_multilingual_factory(model_type, name, source, target):
    def create_setup(directory):
        train_sentencepiece(directory / "sentencepiece.bpe.model", tiny.TRAIN, 200)
        tokenizer = getattr(transformers, name).from_pretrained(
            directory, src_lang=source, tgt_lang=target, extra_special_tokens=[source, target]
        )
        return model_type, tokenizer, {}

    return create_setup


TRANSLATORS = {
    "marian": create_marian_setup,
    "mbart": create_multilingual_factory("mbart", "MBartTokenizer", "en_XX", "de_DE"),
    "mbart-50": create_multilingual_factory("mbart", "MBart50Tokenizer", "en_XX", "de_DE"),
    "nllb": create_multilingual_factory("m2m_100", "NllbTokenizer", "eng_Latn", "deu_Latn"),
}


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("name", TRANSLATORS)
def test_a_translation_is_tokenized_as_a_target(tmp_path, name):
    model_type, tokenizer, options = TRANSLATORS[name](tmp_path)
    options |= dict.fromkeys(tiny.SHAPE, ...) | SEQ2SEQ
    options |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    tiny.create_model(model_type, auto=transformers.AutoModelForSeq2SeqLM, **options).save_pretrained(
        tmp_path / "saved"
    )
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")
    batch = tokenizer(SOURCE, text_target=TARGET, return_tensors="pt")
    labels = batch["labels"][0]
    assert labels.tolist() != tokenizer(TARGET).input_ids
    reference_log_probs = model(**batch).logits[0].log_softmax(-1)[range(len(labels)), labels].tolist()
    code = getattr(tokenizer, "tgt_lang", None)
    expected = [
        v
        for v, token in zip(reference_log_probs, tokenizer.convert_ids_to_tokens(labels), strict=True)
        if token != code
    ]

    tokenizer.save_pretrained(tmp_path / "saved")
    for scorer in (lmppl.load(model, tokenizer=tokenizer), tmp_path / "saved"):
        actual = tiny.compute_token_scores(
            scorer, [{"src": SOURCE, "text": TARGET}], context_column="src", eos=True
        )
        assert actual == pytest.approx(expected, abs=1e-4)
    assert tokenizer(SOURCE).input_ids == batch["input_ids"][0].tolist()


def compute_reference_loss(model, ids):
    ids = torch.tensor([ids])
    return model.eval()(input_ids=ids, labels=ids).loss.item()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [700, 701]},
    ],
)
def test_an_adapter_may_add_tokens(tmp_path, tied, options):
    base = tiny.save_checkpoint(tmp_path / "base", tie_word_embeddings=tied)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(base), tiny.create_tokenizer()
    tokenizer.add_tokens(["<tool>", "<done>"])
    model.resize_token_embeddings(len(tokenizer))
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    )
    model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    text = "Rain <tool> falls <done>"
    expected = compute_reference_loss(model, [0, *tokenizer.encode(text)])
    assert lmppl.evaluate(tmp_path / "adapter", [text]).loss == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("config_class", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_tuned_prompt_leaves_fewer_positions(tmp_path, config_class):
    base = tiny.save_checkpoint(
        tmp_path / "base", tiny.create_model("gpt2", max_position_embeddings=64, num_key_value_heads=...)
    )
    config = config_class(task_type="CAUSAL_LM", num_virtual_tokens=8)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    ids = torch.tensor([[0, *tiny.create_tokenizer().encode(tiny.TEST)[:56]]])
    expected = model(input_ids=ids[:, :-1]).logits[0, -56:].log_softmax(-1)[range(56), ids[0, 1:]].tolist()
    for scorer in (lmppl.load(tmp_path / "adapter"), lmppl.load(model)):
        assert scorer.max_context_length == 56
        assert tiny.compute_token_scores(scorer, [tiny.TEST])[:56] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "positions", "padding", "limit"),
    [("roberta", 64, 1, 62), ("roberta", 66, 0, 65), ("bert", 66, 0, 66), ("mpnet", 64, 1, 62)],
)
def test_positions_are_counted_as_the_architecture_does(model_type, positions, padding, limit):
    options = {"max_position_embeddings": positions, "pad_token_id": padding}
    model = tiny.create_model(model_type, auto=transformers.AutoModelForMaskedLM, **options)
    model(input_ids=torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(input_ids=torch.full((1, limit + 1), 5))
    result = lmppl.evaluate(model, [tiny.TEST[:400]], tokenizer=tiny.create_tokenizer(mask_token="<mask>"))
    assert result.resolved["window"] == limit < result.tokens


def test_a_mistral_checkpoint_with_only_its_own_tokenizer_file(tmp_path):
    model = tiny.create_model("mistral", vocab_size=131072, bos_token_id=1, eos_token_id=2)
    model.save_pretrained(tmp_path)
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", tmp_path / "tekken.json")
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path), f"{TARGET}. 猫 1984\n\n[INST]"
    result = lmppl.evaluate(tmp_path, [text])
    assert result.loss == pytest.approx(compute_reference_loss(model, tokenizer.encode(text)), abs=1e-4)
    assert result.bits_per_byte == pytest.approx(-result.log_likelihood / math.log(2) / len(text.encode()))


def test_in_a_script_without_spaces_each_token_is_masked_alone():
    model = tiny.create_model("bert", auto=transformers.AutoModelForMaskedLM)
    scorer = lmppl.load(model, tokenizer=tiny.create_tokenizer(mask_token="<mask>"))
    for text, should_match in (("小船在桥边等候，天色已晚。", True), ("Kleinbootwartebrücke", False)):
        within, alone = (
            tiny.compute_token_scores(scorer, [text], masking=m) for m in ("within-word", "original")
        )
        assert (within == pytest.approx(alone, abs=1e-5)) == should_match
