"""The lm-eval model and command, against lm-eval's own `hf` model."""

import json
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
import transformers
from harness_peer import PAIRS, TOKENIZER_OPTIONS, create_hf_model, create_requests, create_tokenizer

import lmppl

lm_eval = pytest.importorskip("lm_eval")

from lmppl.integrations.lm_eval import LmpplLM  # noqa: E402
from lmppl.integrations.lm_eval.command import add_default_model  # noqa: E402

DOCUMENTS = [tiny.TEST[:700], "Rain.", "", "<s>Rain.", "<|endoftext|>Rain.<|endoftext|> 猫"]


@pytest.fixture(scope="module")
def model():
    return tiny.create_model()


def assert_same_responses(actual_model, expected_model, pairs=PAIRS):
    """Compare both kinds of request, and return the expected `is_greedy` flags."""
    actual, expected = (
        model.loglikelihood(create_requests(*pairs), disable_tqdm=True)
        for model in (actual_model, expected_model)
    )
    assert actual == [(pytest.approx(score, rel=1e-5), is_greedy) for score, is_greedy in expected]
    actual_totals, expected_totals = (
        model.loglikelihood_rolling(create_requests(*zip(DOCUMENTS)), disable_tqdm=True)
        for model in (actual_model, expected_model)
    )
    assert actual_totals == pytest.approx(expected_totals, rel=1e-5)
    return [is_greedy for _, is_greedy in expected]


def create_random_pairs(model, tokenizer):
    """Split sentences at random, and continue some with the model's most probable tokens."""
    generator, pairs = random.Random(0), []
    for sentence in tiny.SENTENCES[:24]:
        offset = generator.randrange(1, len(sentence) // 2)
        pairs.append((sentence[:offset], sentence[offset : offset + 30]))
        ids = torch.tensor([tokenizer.encode(sentence[:60].rstrip() + ".")])
        ending = tokenizer.decode(model(ids).logits[0, -1].argmax())
        pairs += [
            (sentence[:60].rstrip() + ".", ending + suffix) for suffix in ("", " the") if ending[0] == " "
        ]
    return pairs


@pytest.mark.parametrize("kind", TOKENIZER_OPTIONS)
def test_each_request_agrees_with_hf(model, kind):
    pairs = PAIRS + create_random_pairs(model, create_tokenizer(kind))
    actual = LmpplLM(pretrained=model, tokenizer=create_tokenizer(kind), max_length=32)
    expected = create_hf_model(model, create_tokenizer(kind), max_length=32)
    assert set(assert_same_responses(actual, expected, pairs)) == {True, False}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("adds BOS", {"add_bos_token": False}),
        ("adds BOS", {"add_bos_token": True}),
        ("declares BOS", {"add_bos_token": True}),
        ("only EOS", {"add_bos_token": True}),
        ("adds BOS", {"prefix_token_id": 0}),
    ],
)
def test_the_start_token_arguments_agree_with_hf(model, tmp_path, kind, options):
    model.save_pretrained(tmp_path)
    create_tokenizer(kind).save_pretrained(tmp_path)
    actual = LmpplLM(pretrained=tmp_path, **options)
    expected = create_hf_model(str(tmp_path), device="cpu", **options)
    assert actual.max_length == expected.max_length == 256
    assert_same_responses(actual, expected, PAIRS[:10])


def test_a_function_and_a_loaded_scorer_can_be_the_model(model):
    tokenizer = tiny.create_tokenizer()
    expected = create_hf_model(model, tiny.create_tokenizer(), max_length=32)
    assert_same_responses(LmpplLM(lambda ids: model(ids), 32, tokenizer=tokenizer), expected, PAIRS[:12])
    scorer = lmppl.load(model, tokenizer=tokenizer, window=32, stride=4, eos=True)
    assert_same_responses(LmpplLM(scorer), expected, PAIRS[:12])


@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_chat_templates_agree_with_hf(model, add_generation_prompt):
    options = {"chat_template_args": {"marker": "!"}, "enable_thinking": False}
    actual = LmpplLM(model, tokenizer=create_tokenizer("adds BOS"), **options)
    expected = create_hf_model(model, create_tokenizer("adds BOS"), **options)
    messages = [{"role": role, "content": "The river"} for role in ("system", "user", "assistant")]
    prompt = actual.apply_chat_template(messages, add_generation_prompt)
    assert prompt == expected.apply_chat_template(messages, add_generation_prompt)
    assert prompt.startswith("<s>[user!]")
    assert actual.chat_template(True) == expected.chat_template(True)


def test_a_tokenizer_name_and_a_template_file_replace_the_checkpoints(checkpoint, tmp_path, saved):
    create_tokenizer("adds BOS").save_pretrained(tmp_path / "tokenizer")
    template = saved("template.jinja", "{{ bos_token }}{{ messages[0].content }}:")
    actual = LmpplLM(checkpoint, tokenizer=str(tmp_path / "tokenizer"), chat_template=template)
    assert actual.apply_chat_template([{"role": "user", "content": "Rain"}]) == "<s>Rain:"
    assert actual.tokenizer_name != LmpplLM(checkpoint, tokenizer=str(tmp_path / "tokenizer")).tokenizer_name
    assert_same_responses(
        actual, create_hf_model(tiny.create_model(), create_tokenizer("adds BOS")), PAIRS[:2]
    )


def test_a_shared_context_is_computed_once():
    model, token_counts = tiny.create_model(), []
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: token_counts.append(args[0].numel()))
    harness_model = LmpplLM(model, tokenizer=tiny.create_tokenizer())
    contexts = [tiny.TEST[:400], tiny.TEST[400:800]]
    harness_model.loglikelihood(create_requests(("A", " river")))  # runs the probes
    token_counts.clear()
    endings = [" The river.", " A boat.", " No rain.", " Some fish."]
    harness_model.loglikelihood(
        create_requests(*((context, ending) for ending in endings for context in contexts))
    )
    assert sum(token_counts) < 1.3 * len(tiny.create_tokenizer().encode("".join(contexts)))


def test_responses_reach_the_cache_before_the_call_returns(model):
    harness_model = LmpplLM(model, tokenizer=tiny.create_tokenizer())
    harness_model.set_cache_hook(hook := mock.Mock())
    responses = harness_model.loglikelihood(create_requests(*PAIRS[:3]))
    (total,) = harness_model.loglikelihood_rolling(create_requests(("Rain.",)))
    expected = {("loglikelihood", pair, response) for pair, response in zip(PAIRS, responses, strict=False)}
    assert {call.args for call in hook.add_partial.mock_calls} == expected | {
        ("loglikelihood_rolling", ("Rain.",), total)
    }


def test_invalid_arguments_and_requests_are_rejected(model, checkpoint):
    harness_model = LmpplLM(checkpoint, max_length=4, device="cuda:0", batch_size="auto", dtype="float32")
    masked = tiny.create_model("bert", auto=transformers.AutoModelForMaskedLM, pad_token_id=0)
    invalid_calls = {
        "Name a model": LmpplLM,
        "ngram:3 is not a causal neural model": lambda: LmpplLM("ngram:3"),
        "BertForMaskedLM is not a causal": lambda: LmpplLM(
            masked, tokenizer=tiny.create_tokenizer(mask_token="<mask>")
        ),
        "max_length=999.*at most 256": lambda: LmpplLM(checkpoint, 999),
        "Did you mean 'max_length'": lambda: LmpplLM(checkpoint, max_len=8),
        "no argument 'stride'": lambda: LmpplLM(checkpoint, stride=8),
        "Name the adapter as pretrained": lambda: LmpplLM(checkpoint, peft="adapter"),
        "dtype can't be 'int8'": lambda: LmpplLM(checkpoint, dtype="int8"),
        "contradicts precision=fast": lambda: LmpplLM(checkpoint, dtype=torch.float32, precision="fast"),
        "enable_thinking": lambda: LmpplLM(checkpoint, enable_thinking=True),
        "no chat template": lambda: harness_model.apply_chat_template([{"role": "user", "content": "a"}]),
        "over max_length=4": lambda: harness_model.loglikelihood(create_requests(("A", tiny.SENTENCES[0]))),
        "no tokens in its continuation": lambda: harness_model.loglikelihood(create_requests(("A", ""))),
        "no tokens in its context": lambda: harness_model.loglikelihood(create_requests((" ", "A"))),
        "need text generation": lambda: harness_model.generate_until(create_requests(("A", {}))),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(lmppl.InputError, match=message):
            call()
    assert harness_model.loglikelihood([]) == []


def create_task(name, output_type, records, **options):
    import datasets

    dataset = datasets.DatasetDict(test=datasets.Dataset.from_list(records))
    config = {
        "task": name,
        "output_type": output_type,
        "custom_dataset": lambda **_: dataset,
        "test_split": "test",
    }
    return lm_eval.api.task.ConfigurableTask(config=config | options)


def test_generation_is_rejected_before_any_request_is_scored(checkpoint):
    from lm_eval.evaluator import evaluate

    records = [{"question": "The river", "answer": " is deep."}]
    fields = {"doc_to_text": "question", "doc_to_target": "answer"}
    tasks = {name: create_task(name, name, records, **fields) for name in ("loglikelihood", "generate_until")}
    with (
        mock.patch("lmppl.integrations.lm_eval.model.run_evaluation") as run_evaluation,
        pytest.raises(lmppl.InputError, match=r"tasks \(generate_until\) need text generation"),
    ):
        evaluate(LmpplLM(checkpoint), {"tasks": tasks, "groups": {}})
    run_evaluation.assert_not_called()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--tasks a", "run --model lmppl --tasks a"),
        ("run --tasks a --model hf", "run --model lmppl --tasks a --model hf"),
        *(
            (arguments, arguments)
            for arguments in ("", "--help", "run", "run -h", "ls tasks", "run --config a.yaml")
        ),
    ],
)
def test_the_default_model_is_lmppl(arguments, expected):
    assert add_default_model(arguments.split()) == expected.split()


def test_the_command_passes_help_to_lm_eval(cli):
    outcome = cli("lm-eval", "run", "--help")
    assert (outcome.status, "--num_fewshot" in outcome.out) == (0, True)


def test_importing_the_model_keeps_lm_evals_own_models():
    assert lm_eval.api.registry.get_model("lmppl") is LmpplLM
    assert "hf" in lm_eval.api.registry.model_registry


def test_a_missing_lm_eval_is_reported_with_its_remedy():
    script = "import sys, lmppl.cli; sys.modules['lm_eval'] = None; lmppl.cli.main()"
    process = subprocess.run([sys.executable, "-c", script, "lm-eval", "ls"], capture_output=True, text=True)
    assert (process.returncode, "pip install lm-eval" in process.stderr) == (2, True)


@pytest.mark.peer
def test_the_command_gives_hfs_metrics_and_samples(cli, model, tmp_path, monkeypatch):
    """Run a five-shot task with a chat template. Indexing lm-eval's own tasks would take most of the time."""
    from lm_eval.tasks import TaskManager

    initialize = TaskManager.__init__
    monkeypatch.setattr(
        TaskManager, "__init__", lambda *args, **kwargs: initialize(*args, **kwargs, include_defaults=False)
    )
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # lm-eval overwrites it
    model.save_pretrained(tmp_path / "model")
    create_tokenizer("adds BOS").save_pretrained(tmp_path / "model")
    records = [
        {
            "question": sentence[:40],
            "choices": [text[:20] for text in tiny.SENTENCES[index : index + 4]],
            "label": index % 4,
        }
        for index, sentence in enumerate(tiny.SENTENCES[:12])
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "data.jsonl")},
            "cache_dir": str(tmp_path / "cache"),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }
    (tmp_path / "endings.yaml").write_text(json.dumps(task))
    options = ["--include_path", tmp_path, "--tasks", "endings", "--num_fewshot", 5, "--apply_chat_template"]
    options += ["--model_args", f"pretrained={tmp_path / 'model'}", "--log_samples"]
    reports, scores = [], []
    for name, model_options in {"lmppl": [], "hf": ["--model", "hf"]}.items():
        outcome = cli("lm-eval", *options, *model_options, "--output_path", tmp_path / name)
        assert outcome.status == 0, outcome.err
        reports.append(json.loads(next((tmp_path / name).rglob("results_*.json")).read_text()))
        samples = map(json.loads, next((tmp_path / name).rglob("samples_*.jsonl")).read_text().splitlines())
        scores.append([float(score) for sample in samples for score, _ in sample["filtered_resps"]])
    assert reports[0]["results"] == reports[1]["results"]
    assert (len(scores[0]), scores[0]) == (48, pytest.approx(scores[1], rel=1e-5))
    assert (reports[0]["config"]["model"], reports[0]["config"]["model_dtype"]) == ("lmppl", "float32")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("config_name", "file_name", "split"),
    [
        ("blimp/wh_vs_that_with_gap.yaml", "blimp/wh_vs_that_with_gap.jsonl", "train"),
        ("lambada/lambada_openai.yaml", "lambada/lambada_test.jsonl", "test"),
    ],
)
def test_lm_evals_own_tasks_give_hfs_metrics(real, corpora, tmp_path, config_name, file_name, split):
    from lm_eval.tasks import TaskManager

    data_file = tmp_path / "data.jsonl"
    data_file.write_bytes(b"\n".join((corpora / file_name).read_bytes().splitlines()[:16]))
    task = {
        "include": str(Path(lm_eval.__file__).parent / "tasks" / config_name),
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {split: str(data_file)}, "cache_dir": str(tmp_path)},
        "task": "local",
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    model, tokenizer = real("distilbert/distilgpt2")
    actual, expected = (
        lm_eval.evaluate(
            harness_model,
            TaskManager(include_path=tmp_path, include_defaults=False).load(["local"]),
            bootstrap_iters=0,
        )["results"]["local"]
        for harness_model in (LmpplLM(model, tokenizer=tokenizer), create_hf_model(model, tokenizer))
    )
    assert 0 < actual["acc,none"] < 1
    metrics = {name: value for name, value in expected.items() if isinstance(value, float)}
    assert {name: actual[name] for name in metrics} == pytest.approx(metrics, rel=1e-4)
