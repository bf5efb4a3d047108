"""Contexts, conversations, masked and encoder-decoder models, adapters and other checkpoints."""

import copy
import json

import pytest
import reference
import tiny
import torch
import transformers
from reference import approx_reference_total

import lmppl

pytestmark = pytest.mark.usefixtures("tuned")

TEXTS = tiny.SENTENCES[:6]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes."},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "And again: yes"},
    {"role": "assistant", "content": " Yes, 猫. "},
]


def get_scored_text(scorer, record):
    return "".join(row["text"] for row in lmppl.evaluate(scorer, [record], per="token").rows)


def test_a_context_is_read_and_not_scored():
    model, tokenizer = tiny.create_model(), tiny.create_tokenizer()
    records = [
        {"q": "The river", "a": " is deep."},
        {"q": None, "a": "Rain."},
        {"q": "Only a prompt", "a": ""},
    ]
    result = lmppl.evaluate(
        model, records, tokenizer=tokenizer, column="a", context_column="q", per="document"
    )
    full_scores = reference.score_texts(model, tokenizer, ["The river is deep."])
    expected = [
        sum(full_scores[len(tokenizer.encode("The river")) :]),
        approx_reference_total(model, ["Rain."]).expected,
        0,
    ]
    assert [row["log_likelihood"] for row in result.rows] == pytest.approx(expected, rel=1e-5)
    assert (result.bytes, result.words) == (14, 3)


def test_a_truncated_context_is_reported(caplog):
    records = [{"q": tiny.TEST, "a": " The end."}]
    assert lmppl.evaluate(tiny.Spy(), records, column="a", context_column="q").notes == []
    assert (
        "only part of their context"
        in lmppl.evaluate(tiny.Spy(), records, column="a", context_column="q", window=64).notes[0]
    )
    assert "only part of their context" in caplog.text


@pytest.mark.peer
@torch.no_grad()
def test_only_the_assistants_turns_are_scored(real):
    model, tokenizer = real("HuggingFaceTB/SmolLM2-135M-Instruct")
    # The same template with generation markers, so that transformers returns the assistant mask.
    marked = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    )
    encoded = tokenizer.apply_chat_template(
        CHAT, chat_template=marked, return_assistant_tokens_mask=True, return_tensors="pt"
    )
    ids, mask = encoded["input_ids"], encoded["assistant_masks"].bool()
    assert ids[0].tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"]
    output = model(ids, labels=ids.masked_fill(~mask, -100))
    result = lmppl.evaluate(model, [{"messages": CHAT}], accuracy=True)
    assert (result.loss, result.tokens) == (pytest.approx(output.loss.item(), rel=1e-5), mask.sum())
    assert (result.bytes, result.words) == (len("yes Yes, 猫. ".encode()), 3)
    is_correct = (output.logits[0, :-1].argmax(-1) == ids[0, 1:])[mask[0, 1:]]
    assert 0 < result.accuracy == is_correct.sum().item() / result.tokens


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.role }}: {{ m.content }}\n\n", "yes Yes, 猫. "),
        ("<s>{{ m.role }}\n{{ m.content | trim }}<|endoftext|>\n", "yes<|endoftext|>Yes, 猫.<|endoftext|>"),
        (
            "{{ m.content | upper }}{% if loop.last %}<|endoftext|>{% else %}|{% endif %}",
            "YES YES, 猫. <|endoftext|>",
        ),
    ],
)
def test_turns_are_found_in_templates_that_mark_none(turn, expected):
    scorer = tiny.Spy(
        tiny.create_tokenizer(
            chat_template="{% for m in messages %}" + turn + "{% endfor %}", bos_token="<s>"
        )
    )
    assert get_scored_text(scorer, {"messages": CHAT}).strip() == expected.strip()


def test_a_conversation_needs_a_template():
    with pytest.raises(lmppl.InputError, match="no chat template"):
        get_scored_text(tiny.Spy(), {"messages": CHAT})


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["bert", "roberta", "modernbert", "fnet"])
def test_a_masked_model_scores_a_long_text_in_centered_windows(model_type):
    model = tiny.create_model(model_type, auto=transformers.AutoModelForMaskedLM, pad_token_id=2)
    tokenizer = tiny.create_tokenizer("<s> $A <|endoftext|>", mask_token="<mask>")
    ids = tokenizer.encode(tiny.TEST[:200], add_special_tokens=False)
    expected = []
    for index, token in enumerate(ids):
        begin = min(max(0, (index - 4) // 8 * 8), len(ids) - 16)
        inputs = [1, *ids[begin:index], 2, *ids[index + 1 : begin + 16], 0]
        expected.append(
            model(torch.tensor([inputs])).logits[0, index - begin + 1].log_softmax(-1)[token].item()
        )
    actual = tiny.compute_token_scores(
        model, [tiny.TEST[:200]], tokenizer=tokenizer, window=18, stride=8, masking="original"
    )
    assert actual == pytest.approx(expected, abs=2e-4)


@torch.no_grad()
def compute_reference_losses(model, tokenizer, records):
    batches = (tokenizer(r["source"], text_target=r["text"], return_tensors="pt") for r in records)
    return [model(**batch).loss.item() for batch in batches]


PAIRS = [{"source": f"summarize: {a}", "text": b[:60]} for a, b in zip(TEXTS, reversed(TEXTS), strict=True)]


@pytest.mark.peer
def test_t5_matches_the_reference_loss(real):
    name = "google-t5/t5-small"
    result = lmppl.evaluate(name, PAIRS, context_column="source", eos=True, per="document")
    expected = compute_reference_losses(*real(name, "AutoModelForSeq2SeqLM"), PAIRS)
    assert [row["cross_entropy"] for row in result.rows] == pytest.approx(expected, rel=3e-5)
    assert result.measure == "conditional likelihood"
    with pytest.raises(lmppl.InputError, match="--context-column"):
        lmppl.evaluate(name, TEXTS)


@torch.no_grad()
def test_a_decoder_with_two_prefix_tokens_reads_both():
    shape = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in [("layers", 1), ("attention_heads", 2)]
    }
    model = tiny.create_model(
        "bart", auto=transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0, pad_token_id=2, **shape
    )
    tokenizer = tiny.create_tokenizer("<s> $A <|endoftext|>")
    expected = []
    for pair in PAIRS:
        batch = tokenizer(pair["source"], text_target=pair["text"], return_tensors="pt")
        log_probs = model(**batch).logits[0].log_softmax(-1)
        expected += log_probs.gather(1, batch["labels"].T)[1:-1, 0].tolist()
    scorer = lmppl.load(model, tokenizer=tokenizer, context_column="source")
    assert tiny.compute_token_scores(scorer, PAIRS) == pytest.approx(expected, abs=3e-4)
    with pytest.raises(lmppl.InputError, match="over the window of 8"):
        lmppl.evaluate(scorer, PAIRS, window=8)


def test_a_mask_or_context_token_outside_the_embeddings_is_rejected():
    tokenizer = tiny.create_tokenizer(mask_token="<added>")
    masked = tiny.create_model("bert", auto=transformers.AutoModelForMaskedLM)
    options = {"decoder_start_token_id": 0, "d_kv": 8, "d_ff": 48, "num_layers": 1}
    encoder_decoder = tiny.create_model("t5", auto=transformers.AutoModelForSeq2SeqLM, **options)
    settings = {"tokenizer": tokenizer, "context_column": "source", "special_tokens": True}
    for model, source in [(masked, "The"), (encoder_decoder, "<added>")]:
        with pytest.raises(lmppl.InputError, match=r"'<added>' the id 700.*vocab_size is only 700"):
            lmppl.evaluate(model, [{"source": source, "text": " river"}], **settings)


@pytest.mark.parametrize("modules", [["q_proj", "up_proj"], ["gate_proj", "lm_head"]])
@pytest.mark.filterwarnings("ignore:.*(vocabulary|embedding)")
def test_a_lora_adapter_matches_the_reference_loss(checkpoint, tmp_path, modules):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=modules, init_lora_weights=False)
    tuned = peft.get_peft_model(base, config).eval()
    tuned.save_pretrained(tmp_path)
    expected = approx_reference_total(tuned, TEXTS)
    assert (
        lmppl.evaluate(tmp_path, TEXTS).log_likelihood
        == expected
        != approx_reference_total(tiny.create_model(), TEXTS).expected
    )
    scorer = lmppl.load(tuned)
    assert lmppl.evaluate(scorer, TEXTS).log_likelihood == expected
    with tuned.disable_adapter():
        assert lmppl.evaluate(scorer, TEXTS).log_likelihood == approx_reference_total(
            tiny.create_model(), TEXTS
        )


def test_the_text_side_of_a_multimodal_checkpoint(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**tiny.SHAPE, initializer_range=0.3),
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=16, patch_size=8),
        image_token_index=2,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    result = lmppl.evaluate(tiny.save_checkpoint(tmp_path, model), TEXTS)
    assert (result.log_likelihood, result.resolved["window"], result.notes) == (
        approx_reference_total(model, TEXTS),
        256,
        [],
    )


def test_a_quantized_gguf_file(tmp_path):
    gguf = pytest.importorskip("gguf")
    model, path = tiny.create_model("qwen2", intermediate_size=64), tmp_path / "tiny.gguf"
    writer = gguf.GGUFWriter(path, "qwen2")
    sizes = {"context_length": 256, "embedding_length": 32, "block_count": 2, "feed_forward_length": 64}
    for name, size in (sizes | {"head_count": 4, "head_count_kv": 2, "layer_norm_rms_eps": 1e-6}).items():
        getattr(writer, f"add_{name}")(size)
    vocabulary = json.loads(tiny.create_tokenizer().backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(list(vocabulary["vocab"]))
    writer.add_token_types([3] * 3 + [1] * (tiny.VOCABULARY - 3))
    writer.add_token_merges([" ".join(pair) for pair in vocabulary["merges"]])
    writer.add_eos_token_id(0)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    quantization_type = gguf.GGMLQuantizationType.Q8_0
    for name, weight in model.state_dict().items():
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if weight.dim() == 1:
            writer.add_tensor(name, weight.numpy())
        else:
            writer.add_tensor(
                name,
                quantized := gguf.quantize(weight.numpy(), quantization_type),
                raw_dtype=quantization_type,
            )
            weight.copy_(torch.from_numpy(gguf.dequantize(quantized, quantization_type)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    texts = ["The river is deep", "Bread needs only four things"]
    assert lmppl.evaluate(path, texts).log_likelihood == approx_reference_total(model, texts)


def test_a_checkpoint_with_no_trained_head_is_rejected(tmp_path):
    classifier = tiny.create_model("gpt2", auto=transformers.AutoModelForSequenceClassification)
    for name, model in {"classifier": classifier, "body": tiny.create_model().model}.items():
        with pytest.raises(lmppl.InputError, match="language-model head"):
            lmppl.evaluate(tiny.save_checkpoint(tmp_path / name, model), TEXTS)
    with pytest.raises(lmppl.InputError, match="language-model head"):
        lmppl.load(classifier, tokenizer=tiny.create_tokenizer())


@torch.no_grad()
def test_kl_equals_the_sum_over_the_vocabulary():
    base, tokenizer = tiny.create_model(), tiny.create_tokenizer()
    variant = copy.deepcopy(base)
    variant.lm_head.weight.copy_((variant.lm_head.weight * 8).round() / 8)
    inputs = [torch.tensor([[0, *tokenizer.encode(text)[:-1]]]) for text in TEXTS]
    p, q = (torch.cat([m(ids).logits[0] for ids in inputs]).double().log_softmax(-1) for m in (base, variant))
    expected = (p.exp() * (p - q)).sum(-1)
    result = lmppl.evaluate(variant, TEXTS, tokenizer=tokenizer, reference=base, per="token")
    assert [row["kl_divergence"] for row in result.rows] == pytest.approx(expected.tolist(), abs=1e-5)
    assert result.kl_divergence == pytest.approx(expected.mean().item(), rel=1e-5)
    assert result.kl_percentiles["90"] == pytest.approx(
        expected.quantile(0.9, interpolation="higher").item(), rel=0.02
    )
    assert result.top1_agreement == pytest.approx((p.argmax(-1) == q.argmax(-1)).double().mean().item())
    assert result.log_likelihood == approx_reference_total(variant, TEXTS)
    same = lmppl.evaluate(base, TEXTS, tokenizer=tokenizer, reference=base)
    assert (same.kl_divergence, same.top1_agreement, same.kl_percentiles["99.9"]) == (0, 1, 0)


def test_the_reference_has_its_own_precision(checkpoint):
    result = lmppl.evaluate(checkpoint, TEXTS, precision="bfloat16", reference=checkpoint)
    assert 0 < result.kl_divergence < 0.1
    assert (result.precision, result.resolved["reference_precision"]) == ("bfloat16", "float32")
    with pytest.raises(lmppl.InputError, match="different vocabularies"):
        lmppl.evaluate(checkpoint, TEXTS, reference="distilbert/distilgpt2")
    with pytest.raises(lmppl.InputError, match="different vocabularies"):
        lmppl.evaluate(
            tiny.create_model(),
            TEXTS,
            tokenizer=tiny.create_tokenizer(),
            reference=tiny.create_model(vocab_size=5000),
        )
