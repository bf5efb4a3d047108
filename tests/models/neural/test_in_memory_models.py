"""An in-memory model is scored with its current weights, and is not modified."""

import functools
import math
from functools import partial

import accelerate
import pytest
import tiny
import torch
import transformers
from architectures import ARCHITECTURES
from reference import approx_reference_total

import lmppl

pytestmark = pytest.mark.usefixtures("tuned")

TEXTS = [tiny.TEST[:900], *tiny.SENTENCES[:6]]  # the first needs two windows
approx_total = partial(approx_reference_total, texts=TEXTS, rel=1e-6, window=256)


def capture_state(model):
    modules = [
        (type(m), m.training, sorted(vars(m)), list(m._forward_hooks), list(m._forward_pre_hooks))
        for m in model.modules()
    ]
    tensors = [(id(p), p.dtype, p.requires_grad, p.tolist()) for p in (*model.parameters(), *model.buffers())]
    state = torch.get_rng_state().tolist(), torch.backends.cuda.matmul.fp32_precision, torch.is_grad_enabled()
    return modules, tensors, model.config.to_dict(), state


@pytest.mark.parametrize("precision", ["exact", "fast", "bfloat16"])
def test_the_model_is_not_modified(precision):
    model = tiny.create_model("gpt2").train()
    model.transformer.h[0].eval()
    model.eval()(torch.tensor([[1, 2]]))  # transformers itself sets attributes on the first forward pass
    model.train().transformer.h[0].eval()
    before = capture_state(model)
    lmppl.evaluate(model, TEXTS, tokenizer=tiny.create_tokenizer(), precision=precision)
    assert capture_state(model) == before
    model(torch.tensor([[1, 2]]), labels=torch.tensor([[1, 2]])).loss.backward()


def test_dropout_and_the_callers_autocast_do_not_affect_the_score():
    model = tiny.create_model("gpt2", resid_pdrop=0.5).train()
    with torch.autocast("cpu", torch.bfloat16):
        actual = lmppl.evaluate(model, TEXTS, tokenizer=tiny.create_tokenizer()).log_likelihood
    assert actual == approx_total(model)


def test_a_scorer_made_in_inference_mode_works_outside_it():
    model = tiny.create_model("phi3", **ARCHITECTURES["phi3"][0])  # its RoPE writes to a buffer
    with torch.inference_mode():
        scorer = lmppl.load(model, tokenizer=tiny.create_tokenizer())
        inside = lmppl.evaluate(scorer, TEXTS).log_likelihood
    assert lmppl.evaluate(scorer, TEXTS).log_likelihood == approx_total(model) == inside


def test_a_scorer_follows_the_weights_however_they_change():
    model = tiny.create_model()
    scorer = lmppl.load(model, tokenizer=tiny.create_tokenizer())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run_training_step():
        model(torch.tensor([[5, 6, 7]]), labels=torch.tensor([[5, 6, 7]])).loss.backward()
        optimizer.step()

    changes = [
        lambda: None,
        run_training_step,
        # Does not increment the tensor's version.
        lambda: model.model.layers[0].mlp.up_proj.weight.data[1, 1:3].add_(5),
        lambda: model.model.norm.weight.data[1].add_(2),
        lambda: model.load_state_dict(tiny.create_model(seed=1).state_dict()),
        lambda: model.set_output_embeddings(torch.nn.Linear(32, tiny.VOCABULARY)),
        lambda: model.to(torch.bfloat16),
    ]
    totals = []
    for change in changes:
        change()
        totals.append(lmppl.evaluate(scorer, TEXTS).log_likelihood)
        assert totals[-1] == approx_total(model)
    assert len(set(totals)) == len(totals)


@pytest.mark.parametrize("model_type", ["gpt2", "mamba", "mixtral"])
def test_exact_runs_a_16_bit_model_in_float32(model_type):
    model = tiny.create_model(model_type).to(torch.float16)
    assert lmppl.evaluate(
        model, TEXTS, tokenizer=tiny.create_tokenizer(), window=256
    ).log_likelihood == approx_total(model)
    assert model.dtype == torch.float16


def test_wrapped_models_are_unwrapped():
    model = tiny.create_model()
    partly_compiled = tiny.create_model()
    partly_compiled.forward = torch.compile(partly_compiled.forward)
    partly_compiled.model.layers[0].compile()
    partly_compiled.model.layers[1] = torch.compile(partly_compiled.model.layers[1])
    for wrapped in (torch.compile(model), torch.nn.DataParallel(model), partly_compiled):
        assert lmppl.evaluate(
            wrapped, TEXTS, tokenizer=tiny.create_tokenizer()
        ).log_likelihood == approx_total(model)


def load_offloaded_model(directory, tmp_path, **options):
    device_map = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers.0": "cpu"}
    device_map |= {"model.layers.1": "disk", "model.norm": "disk", "lm_head": "disk"}
    return transformers.AutoModelForCausalLM.from_pretrained(
        directory, device_map=device_map, offload_folder=tmp_path, **options
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_offloaded_model_is_scored_in_one_pass_and_keeps_its_types(tmp_path, dtype):
    directory = tiny.save_checkpoint(tmp_path / "model", tiny.create_model(vocab_size=130_000).to(dtype))
    stored = transformers.AutoModelForCausalLM.from_pretrained(directory)
    model = load_offloaded_model(directory, tmp_path)
    passes = []
    model.model.layers[0].register_forward_hook(lambda *_: passes.append(1))
    scorer = lmppl.load(model)
    result = lmppl.evaluate(scorer, TEXTS)
    assert result.log_likelihood == approx_total(stored)
    assert result.notes == ["some weights are offloaded, and are fetched again for each batch"]
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    passes.clear()
    assert lmppl.evaluate(scorer, TEXTS[:1], max_tokens=256).tokens == 256
    assert len(passes) == 1


@pytest.mark.parametrize(
    "module_name", ["model.layers.0", "model.layers.1.mlp.up_proj", "model.layers.1.mlp.act_fn", "lm_head"]
)
def test_a_hook_is_honored_from_when_it_is_added_until_it_is_removed(module_name):
    model = tiny.create_model()
    scorer, plain = lmppl.load(model, tokenizer=tiny.create_tokenizer()), approx_total(model)
    assert lmppl.evaluate(scorer, TEXTS).log_likelihood == plain
    with model.get_submodule(module_name).register_forward_hook(lambda _, __, output: output.sin()):
        result = lmppl.evaluate(scorer, TEXTS)
        assert (result.log_likelihood, result.notes) == (approx_total(model), [])
        assert result.log_likelihood != plain
    assert lmppl.evaluate(scorer, TEXTS).log_likelihood == plain


def test_a_changed_attribute_or_config_is_honored():
    model = tiny.create_model("granite")
    scorer, totals = lmppl.load(model, tokenizer=tiny.create_tokenizer()), []
    for owner, name in [(model.model.layers[0].self_attn, "scaling"), (model.config, "logits_scaling")]:
        setattr(owner, name, 0.5)
        totals.append(lmppl.evaluate(scorer, TEXTS).log_likelihood)
        assert totals[-1] == approx_total(model)
    assert totals[0] != totals[1]


def test_a_model_that_rescales_its_weights_on_its_first_pass_is_not_modified():
    options = {"attention_hidden_size": 32, "context_length": 256, "rescale_every": 1}
    model = tiny.create_model("rwkv", **options)
    before, expected = capture_state(model), approx_total(model)
    for _ in range(2):
        assert lmppl.evaluate(model, TEXTS, tokenizer=tiny.create_tokenizer()).log_likelihood == expected
    assert capture_state(model) == before


def test_a_model_prepared_for_mixed_precision_gives_the_unwrapped_number():
    model = tiny.create_model("gpt2").train()
    expected = approx_total(model)
    prepared = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    result = lmppl.evaluate(prepared, TEXTS, tokenizer=tiny.create_tokenizer())
    assert (result.log_likelihood, result.notes, prepared.training) == (expected, [], True)


def test_a_model_inside_a_bfloat16_trainer_gives_the_unwrapped_number(tmp_path):
    model, totals = tiny.create_model("gpt2"), []
    scorer = lmppl.load(model, tokenizer=tiny.create_tokenizer())

    class ScoringCallback(transformers.TrainerCallback):
        def on_step_end(self, *args, **options):
            plain = tiny.create_model("gpt2")
            plain.load_state_dict(model.state_dict())
            totals.append(lmppl.evaluate(scorer, TEXTS).log_likelihood)
            assert totals[-1] == approx_total(plain)

    options = transformers.TrainingArguments(
        tmp_path, bf16=True, use_cpu=True, max_steps=2, save_strategy="no", report_to=[]
    )
    data = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
    transformers.Trainer(model, options, train_dataset=data, callbacks=[ScoringCallback()]).train()
    assert len(set(totals)) == 2


def test_dropout_that_a_clone_cannot_disable_is_rejected():
    model = tiny.create_model("gpt2", resid_pdrop=0.5).train()
    originals = {"forward": model.forward}
    model.forward = lambda **kwargs: originals["forward"](**kwargs)
    with pytest.raises(lmppl.InputError, match=r"model.eval\(\)"):
        lmppl.load(model, tokenizer=tiny.create_tokenizer())
    assert lmppl.evaluate(
        model.eval(), TEXTS, tokenizer=tiny.create_tokenizer()
    ).log_likelihood == approx_total(model)


def test_the_softmax_covers_a_vocabulary_larger_than_the_tokenizers():
    model = tiny.create_model(vocab_size=1111)
    assert lmppl.evaluate(model, TEXTS, tokenizer=tiny.create_tokenizer()).log_likelihood == approx_total(
        model
    )


def test_a_vocabulary_smaller_than_the_tokenizers_is_rejected():
    with pytest.raises(lmppl.InputError, match="vocab_size is only 300"):
        lmppl.evaluate(tiny.create_model(vocab_size=300), TEXTS, tokenizer=tiny.create_tokenizer())


def test_a_huge_loss_gives_infinite_perplexity_and_a_finite_likelihood():
    model = tiny.create_model()
    model.lm_head.weight.data *= 1e4
    result = lmppl.evaluate(model, ["A river"], tokenizer=tiny.create_tokenizer())
    assert result.perplexity == math.inf
    assert -math.inf < result.log_likelihood < -1000


def test_invalid_arguments_raise_descriptive_errors():
    model = tiny.create_model()
    scorer = lmppl.load(model, tokenizer=tiny.create_tokenizer(), window=8)
    assert lmppl.evaluate(scorer, TEXTS).resolved["window"] == 8
    invalid_calls = {
        "needs its tokenizer": lambda: lmppl.load(model),
        "no language-model head": lambda: lmppl.load(model.model, tokenizer=tiny.create_tokenizer()),
        "already loaded": lambda: lmppl.evaluate(scorer, TEXTS, precision="bfloat16"),
        "Did you mean 'stride'": lambda: lmppl.evaluate(scorer, TEXTS, strid=4),
        "No file matches": lambda: lmppl.evaluate(scorer, "The cat sat."),
        "not a file name": lambda: lmppl.evaluate(scorer, tiny.TEST),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(lmppl.InputError, match=message):
            call()


def test_a_loaded_scorer_keeps_its_settings_beside_other_models():
    scorer = lmppl.load("ngram:2", train=TEXTS, smoothing="add-k")
    loaded, fitted = lmppl.compare([scorer, "ngram:2"], TEXTS[:2], train=TEXTS[:5], smoothing="mle")
    assert loaded.signature == lmppl.evaluate(scorer, TEXTS[:2]).signature
    assert "smoothing=mle" in fitted.signature


def test_a_model_set_to_flash_attention_is_scored_and_keeps_the_setting():
    model = tiny.create_model()
    expected = approx_total(model)
    model.config._attn_implementation = "flash_attention_2"
    assert lmppl.evaluate(model, TEXTS, tokenizer=tiny.create_tokenizer()).log_likelihood == expected
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.mark.parametrize("patch_source", ["trl", "closure"])
def test_a_patched_forward_runs_the_clones_modules(patch_source):
    model, tokenizer = tiny.create_model(attention_dropout=0.5), tiny.create_tokenizer()
    expected = [
        lmppl.evaluate(model, tiny.SENTENCES[:3], tokenizer=tokenizer, precision=precision).log_likelihood
        for precision in ("exact", "bfloat16")
    ]
    if patch_source == "trl":
        from trl.trainer.utils import add_fused_lm_head

        add_fused_lm_head(model)
    else:
        original_forward = model.forward
        model.forward = functools.wraps(original_forward)(
            lambda *args, **kwargs: original_forward(*args, **kwargs)
        )
    for precision, log_likelihood in zip(("exact", "bfloat16"), expected, strict=True):
        result = lmppl.evaluate(model.train(), tiny.SENTENCES[:3], tokenizer=tokenizer, precision=precision)
        assert (result.log_likelihood, result.notes) == (pytest.approx(log_likelihood, rel=1e-6), [])
    assert model.training
