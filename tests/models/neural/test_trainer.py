"""The callback, in real runs of a Trainer."""

import json
import logging
import sys
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
import transformers
from preloaded import run_script
from reference import use_single_thread

import lmppl

RECORDS = [{"text": text, "domain": "ab"[index % 2]} for index, text in enumerate(tiny.SENTENCES[:6])]
DOMAIN_SETTINGS = {"group_by": "domain", "accuracy": True, "window": 16}


def compute_domain_metrics(model, prefix):
    result = lmppl.evaluate(model, RECORDS, tokenizer=tiny.create_tokenizer(), **DOMAIN_SETTINGS)
    scopes = {"": vars(result)} | {f"{group['group']}_": group for group in result.groups}
    return {f"{prefix}macro_cross_entropy": result.macro_cross_entropy} | {
        f"{prefix}{scope}{name}": values[name]
        for scope, values in scopes.items()
        for name in ("perplexity", "bits_per_byte", "accuracy")
    }


class Reporter(transformers.TrainerCallback):
    """Precedes the callback in the handler's list, as the `report_to` callbacks do."""

    def __init__(self):
        self.perplexities = []

    def on_log(self, args, state, control, logs, **_):
        self.perplexities += [logs["eval_perplexity"]] if "eval_perplexity" in logs else []


def run_trainer(directory, *callbacks, **options):
    """Train until the model has learned token frequencies and overfits, so the best checkpoint is not the last."""
    ids = tiny.create_tokenizer().encode(tiny.TRAIN)
    records = [
        {"input_ids": ids[offset : offset + 32], "labels": ids[offset : offset + 32]}
        for offset in range(0, 1024, 32)
    ]
    steps = {
        "eval_strategy": "steps",
        "eval_steps": 10,
        "save_steps": 10,
        "max_steps": 60,
        "learning_rate": 0.02,
    }
    training_args = transformers.TrainingArguments(
        directory, use_cpu=True, disable_tqdm=True, **steps | options
    )
    trainer = transformers.Trainer(
        tiny.create_model(gain=0),
        training_args,
        train_dataset=records,
        eval_dataset=records[:2],
        processing_class=tiny.create_tokenizer(),
        data_collator=transformers.default_data_collator,
        callbacks=[Reporter(), *callbacks],
    )
    with use_single_thread():
        trainer.train()
    return trainer, {
        log["step"]: log["eval_perplexity"] for log in trainer.state.log_history if "eval_perplexity" in log
    }


@pytest.mark.parametrize("bf16", [False, True])
def test_the_best_checkpoint_is_selected_by_perplexity(tmp_path, bf16):
    options = {"metric_for_best_model": "perplexity", "load_best_model_at_end": True, "bf16": bf16}
    trainer, history = run_trainer(
        tmp_path, lmppl.PerplexityCallback(iter([tiny.TEST]), window=32), **options
    )
    best = min(history, key=history.get)
    assert list(history) == [10, 20, 30, 40, 50, 60]
    assert best < 60
    assert trainer.state.best_model_checkpoint == str(tmp_path / f"checkpoint-{best}")
    assert trainer.pop_callback(Reporter).perplexities == list(history.values())
    for step in (best, 60):
        assert history[step] == pytest.approx(
            lmppl.evaluate(tmp_path / f"checkpoint-{step}", [tiny.TEST], window=32).perplexity, rel=1e-4
        )
    assert trainer.evaluate()["eval_perplexity"] == pytest.approx(history[best])


def test_every_process_gets_the_metric_of_the_full_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    process = run_script(
        "import test_trainer\ntest_trainer.train_on_two_processes()", tmp_path, worker_count=2
    )
    assert process.exitcode == 0, process.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    expected = compute_domain_metrics(tmp_path / "checkpoint-20", "eval_dev_")
    expected["eval_perplexity"] = lmppl.evaluate(
        tmp_path / "checkpoint-20", [tiny.TEST], window=32
    ).perplexity
    assert {key: first[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def create_trainer(directory, callback, dataset_names="x", compute_metrics=None, **options):
    records = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 2
    return transformers.Trainer(
        tiny.create_model(),
        transformers.TrainingArguments(directory, use_cpu=True, disable_tqdm=True, **options),
        train_dataset=records,
        eval_dataset=dict.fromkeys(dataset_names, records) or records,
        processing_class=tiny.create_tokenizer(),
        data_collator=transformers.default_data_collator,
        compute_metrics=compute_metrics,
        callbacks=[callback],
    )


def test_every_metric_is_logged_once_for_several_datasets(tmp_path):
    callback = lmppl.PerplexityCallback(RECORDS, **DOMAIN_SETTINGS)
    options = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "max_steps": 2,
        "metric_for_best_model": "a_perplexity",
    }
    trainer = create_trainer(tmp_path, callback, "xyz", **options)
    with mock.patch.object(callback, "compute_metrics", wraps=callback.compute_metrics) as compute_metrics:
        trainer.train()
        logs = [trainer.evaluate(), trainer.evaluate(), trainer.evaluate(trainer.train_dataset)]
    assert (compute_metrics.call_count, trainer.args.greater_is_better) == (5, False)
    assert [log["step"] for log in trainer.state.log_history if "eval_perplexity" in log] == [1, 2, 2, 2, 2]
    expected = compute_domain_metrics(trainer.model, "eval_")
    for log in logs:
        assert {key: log[key] for key in expected} == pytest.approx(expected)


def test_the_divergence_from_a_reference_is_logged(tmp_path):
    trainer = create_trainer(tmp_path, lmppl.PerplexityCallback(RECORDS, reference=tiny.create_model()))
    logs = trainer.evaluate()
    assert (logs["eval_kl_divergence"], logs["eval_top1_agreement"]) == (pytest.approx(0, abs=1e-6), 1)


def test_choice_accuracy_is_logged(tmp_path):
    records = [{"a": first, "b": second} for first, second in pairwise(tiny.SENTENCES[:8])]
    trainer = create_trainer(tmp_path, lmppl.PerplexityCallback(records, choices=["a", "b"]))
    expected = lmppl.evaluate(trainer.model, records, tokenizer=tiny.create_tokenizer(), choices=["a", "b"])
    assert trainer.evaluate()["eval_choice_accuracy"] == expected.choice_accuracy > 0


def test_accuracy_is_maximized_and_replaces_no_metric_of_the_trainer(tmp_path):
    callback = lmppl.PerplexityCallback(RECORDS, accuracy=True)
    trainer = create_trainer(
        tmp_path, callback, "", lambda _: {"accuracy": 0.5}, metric_for_best_model="accuracy"
    )
    callback.on_train_begin(trainer.args, None, None, model=trainer.model)
    assert trainer.args.greater_is_better
    with pytest.raises(lmppl.InputError, match=r"already logs eval_accuracy\. Pass name="):
        trainer.evaluate()


def test_a_setting_that_cannot_be_logged_is_rejected():
    with pytest.raises(lmppl.InputError, match="per does not apply"):
        lmppl.PerplexityCallback(RECORDS, per="token")


def test_a_sharded_model_is_rejected(tmp_path):
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model = tiny.create_model()
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    finally:
        torch.distributed.destroy_process_group()
    with pytest.raises(lmppl.InputError, match="sharded"):
        lmppl.evaluate(model, ["Rain"], tokenizer=tiny.create_tokenizer())
    with pytest.raises(lmppl.InputError, match="sharded"):
        lmppl.PerplexityCallback(["Rain"]).on_train_begin(None, None, None, model=model)


def test_a_trainer_that_never_evaluates_gets_a_warning(tmp_path):
    with mock.patch.object(logging.getLogger("lmppl"), "warning") as warning:
        run_trainer(tmp_path, lmppl.PerplexityCallback(RECORDS), eval_strategy="no", max_steps=1)
    assert ["Set eval_strategy" in call.args[0] for call in warning.call_args_list] == [True]


def train_on_two_processes():
    trainer, _ = run_trainer(
        sys.argv[1],
        lmppl.PerplexityCallback([tiny.TEST], window=32),
        lmppl.PerplexityCallback(RECORDS, name="dev", **DOMAIN_SETTINGS),
        ddp_backend="gloo",
        max_steps=20,
    )
    assert trainer.args.world_size == 2
    last_log = [log for log in trainer.state.log_history if "eval_perplexity" in log][-1]
    metrics = {key: value for key, value in last_log.items() if not key.endswith(("runtime", "second"))}
    Path(sys.argv[1], f"{trainer.args.process_index}.json").write_text(json.dumps(metrics))
