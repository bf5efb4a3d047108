"""`--model-kwargs`, `--chat-template`, `--allow-extrapolation`, and windows that RoPE scaling extends."""

import json
import shutil
from unittest import mock

import pytest
import reference
import tiny
import transformers
from expected_scores import TEXTS, compute_expected_score

import lmppl
from lmppl.models.neural.loading.checkpoint import Checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SCALINGS = [YARN, {"rope_type": "linear", "factor": 4.0}, {"rope_type": "dynamic", "factor": 4.0}]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
CHAT = [{"messages": [{"role": "user", "content": "Say yes."}, {"role": "assistant", "content": "yes"}]}]
SECRET = "hf_0123456789abcdef"


def create_scaled_model(scaling):
    return tiny.create_model(max_position_embeddings=32, rope_parameters={"rope_theta": 500.0, **scaling})


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_rope_scaling_extends_the_window(scaling):
    tokenizer = tiny.create_tokenizer()
    # Each shorter text follows a longer one, and the third is a prefix of the first.
    ids = tokenizer.encode(tiny.TEST)
    texts = [
        tokenizer.decode(ids[start : start + length])
        for start, length in [(0, 120), (9, 115), (0, 70), (5, 32)]
    ]
    scorer = lmppl.load(create_scaled_model(scaling), tokenizer=tokenizer)
    # A new model for each text, because dynamic scaling keeps state between calls.
    expected = [
        v for text in texts for v in reference.score_texts(create_scaled_model(scaling), tokenizer, [text])
    ]
    assert tiny.compute_token_scores(scorer, texts, window=128) == pytest.approx(expected, abs=3e-4)
    assert lmppl.evaluate(scorer, TEXTS).resolved["window"] == 32
    with pytest.raises(lmppl.InputError, match="at most 128, or add --allow-extrapolation"):
        lmppl.evaluate(scorer, texts, window=129)


def test_extrapolation_needs_rope():
    model = create_scaled_model({"rope_type": "default"})
    tokenizer = tiny.create_tokenizer()
    texts = [tiny.TEST[:300]]
    settings = {"tokenizer": tokenizer, "window": 300, "allow_extrapolation": True}
    assert lmppl.evaluate(model, texts, **settings).log_likelihood == compute_expected_score(model, texts)
    with pytest.raises(lmppl.InputError, match=r"at most 256\. It has no RoPE"):
        lmppl.evaluate(tiny.create_model("gpt2"), texts, **settings)


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_a_rope_override_keeps_the_base_frequency(cli, tmp_path, key):
    tiny.save_checkpoint(tmp_path, create_scaled_model({"rope_type": "default"}))
    text, arguments = tiny.TEST[:200], ["--window", 128, "--model-kwargs", json.dumps({key: YARN}), "--json"]
    (result,) = cli("score", "--text", text, "-m", tmp_path, "--device", "cpu", *arguments).results
    assert result["log_likelihood"] == compute_expected_score(create_scaled_model(YARN), [text])
    assert "yarn" in result["signature"]


def test_a_subfolder_uses_the_tokenizer_above_it(tmp_path):
    tiny.save_checkpoint(tmp_path)
    (model := tiny.create_model(seed=1)).save_pretrained(tmp_path / "step/2")
    result = lmppl.evaluate(tmp_path, TEXTS, device="cpu", model_kwargs={"subfolder": "step/2"})
    assert result.log_likelihood == compute_expected_score(model)
    with pytest.raises(lmppl.InputError, match=r"has no step/3/config\.json"):
        lmppl.load(tmp_path, model_kwargs={"subfolder": "step/3"})


def test_layers_can_be_dropped_on_request(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, num_hidden_layers=1)
    result = lmppl.evaluate(checkpoint, TEXTS, device="cpu", model_kwargs={"num_hidden_layers": 1})
    assert result.log_likelihood == compute_expected_score(model)


@pytest.mark.filterwarnings("ignore")
def test_quantization_on_load_is_compared_with_the_unquantized_reference(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.save_checkpoint(tmp_path, hidden_size=64, intermediate_size=128, gain=0.15)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map="cpu"
    )
    settings = {"device": "cpu", "model_kwargs": {"quantization_config": config}}
    base, quantized = lmppl.compare([tmp_path], TEXTS, reference=tmp_path, **settings)
    assert (base.precision, quantized.precision) == ("float32", "bitsandbytes-nf4+float32")
    assert quantized.log_likelihood == compute_expected_score(model)
    assert quantized.kl_divergence > 0
    misspelled = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_type": "nf4"}}
    with pytest.raises(lmppl.InputError, match="bnb_4bit_type"):
        lmppl.evaluate(tmp_path, TEXTS, model_kwargs=misspelled)


def test_a_job_sweeps_model_kwargs_and_resumes(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "model")
    (tmp_path / "a.txt").write_text(TEXTS[0])
    (job := tmp_path / "job.yaml").write_text(
        "models: [model]\ndata: [a.txt]\noutput: out\ndevice: cpu\n"
        "model_kwargs: [{rms_norm_eps: 0.1}, {rms_norm_eps: 0.5}]\n"
    )
    expected = [compute_expected_score(tiny.create_model(rms_norm_eps=eps), TEXTS[:1]) for eps in (0.1, 0.5)]
    assert [result.log_likelihood for result in lmppl.run(job)] == expected
    with mock.patch.object(Checkpoint, "load", side_effect=AssertionError):
        assert [result.log_likelihood for result in lmppl.run(job)] == expected


@pytest.mark.parametrize(
    ("model_kwargs", "message"),
    [
        ({"token": SECRET}, "HF_TOKEN"),
        ({"adapter_kwargs": {"token": SECRET}}, "HF_TOKEN"),
        (f'{{"token": "{SECRET}"', "invalid JSON"),
        ({"hf_token": SECRET}, "'hf_token', which is neither"),
        ({"trust_remote_code": True}, "--trust-remote-code"),
        ({"auto_map": {"AutoConfig": "a.B"}}, "--trust-remote-code"),
        ({"weights_only": False}, "Unpickling"),
        ({"use_kernels": True}, "remote code"),
        ({"attn_implementation": "owner/kernel"}, "one of eager, sdpa"),
        ({"text_config": {"_attn_implementation_internal": "owner/kernel"}}, "one of eager, sdpa"),
        ({"quantization_config": {"quant_method": "fp8"}}, "kernels from the Hub"),
        ({"dtype": "float16"}, "--precision"),
        ({"rms_norm_epsilon": 0.1}, "Did you mean 'rms_norm_eps'"),
        ({"rope_parameters": {"factor": 2}}, "rope_type"),
        ([1], "JSON object"),
        ({"rope_parameters": 4}, "JSON object as rope_parameters"),
    ],
)
def test_invalid_model_kwargs_are_rejected_without_their_values(
    cli, checkpoint, tmp_path, model_kwargs, message
):
    text = model_kwargs if isinstance(model_kwargs, str) else json.dumps(model_kwargs)
    outcome = cli("score", "--text", "Rain.", "-m", checkpoint, "--model-kwargs", text, "-o", tmp_path)
    assert (outcome.status, message in " ".join(outcome.err.split())) == (2, True), outcome.err
    stored = "".join(path.read_text(errors="replace") for path in tmp_path.rglob("*") if path.is_file())
    assert SECRET not in outcome.out + outcome.err + stored


def test_model_kwargs_do_not_apply_to_a_loaded_model():
    with pytest.raises(lmppl.InputError, match="--model-kwargs does not apply"):
        lmppl.evaluate(tiny.create_model(), TEXTS, tokenizer=tiny.create_tokenizer(), model_kwargs={"a": 1})


def test_a_chat_template_file_replaces_the_tokenizers(checkpoint, saved):
    model, tokenizer = tiny.create_model(), tiny.create_tokenizer(chat_template=TEMPLATE + "\n")
    expected = pytest.approx(lmppl.evaluate(model, CHAT, tokenizer=tokenizer).log_likelihood, rel=1e-5)
    file = saved("template.jinja", "\ufeff" + TEMPLATE + "\r\n")
    result = lmppl.evaluate(checkpoint, CHAT, device="cpu", chat_template=file, reference=checkpoint)
    assert result.log_likelihood == expected
    other = tiny.create_tokenizer(chat_template="Be brief. " + TEMPLATE)
    assert lmppl.evaluate(model, CHAT, tokenizer=other, chat_template=str(file)).log_likelihood == expected
    assert other.chat_template.startswith("Be brief.")
    for name, message in {
        saved("a.txt", "Rain."): "not a Jinja template",
        "absent.jinja": "Can't read",
    }.items():
        with pytest.raises(lmppl.InputError, match=message):
            lmppl.load(checkpoint, chat_template=name)
