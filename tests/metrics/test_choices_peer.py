"""Run the shipped multiple-choice jobs and lm-eval's own tasks on the same local files."""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import tiny

import lmppl

pytestmark = pytest.mark.peer

CONFIGS = Path(__file__).parents[2] / "configs"
TASK_FILES = {
    "hellaswag": "hellaswag/hellaswag.yaml",
    "arc": "arc/arc_easy.yaml",
    "blimp": "blimp/anaphor_gender_agreement.yaml",
}


def create_record(task, rng):
    """Create a record with the fields of the task's dataset, and with random words of the sample text."""

    def create_text():
        return " ".join(
            rng.choice([*tiny.TEST.split(), *["[title]", "[step]", "1984", "café"] * 20], rng.integers(2, 7))
        )

    if task == "blimp":
        return {"sentence_good": create_text(), "sentence_bad": create_text(), "UID": "a"}
    texts, label = [create_text() for _ in range(4)], int(rng.integers(4))
    if task == "arc":
        names = list(rng.choice(["ABCD", "1234"]))
        return {
            "question": create_text(),
            "choices": {"text": texts, "label": names},
            "answerKey": names[label],
        }
    fields = {name: create_text() for name in ("activity_label", "ctx_a", "ctx_b", "ctx")}
    return fields | {"endings": texts, "label": str(label)}


def assert_matches_lm_eval(task, model, path):
    """Assert that both accuracies and each choice's log-likelihood are lm-eval's. Return the result."""
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks._yaml_loader import load_yaml

    config = load_yaml(Path(str(files("lm_eval") / "tasks" / TASK_FILES[task])))
    config |= {"dataset_path": "json", "dataset_name": None, "training_split": None, "validation_split": None}
    config |= {"test_split": "test", "dataset_kwargs": {"data_files": {"test": str(path)}}}
    config["metric_list"] = [{"metric": "acc"}, {"metric": "acc_norm"}]
    peer_model = HFLM(str(model), dtype="float32", device="cpu", batch_size=32)
    output = lm_eval.evaluate(
        peer_model, {config["task"]: ConfigurableTask(config=config)}, bootstrap_iters=0
    )
    metrics, samples = output["results"][config["task"]], output["samples"][config["task"]]
    overrides = {"models": str(model), "data": str(path), "output": None, "device": "cpu", "per": "document"}
    (result,) = lmppl.run(CONFIGS / f"{task}.yaml", **overrides)
    assert [row["choice_log_likelihoods"] for row in result.rows] == [
        pytest.approx([response[0] for response in sample["filtered_resps"]], rel=1e-4) for sample in samples
    ]
    assert (result.choice_accuracy, result.choice_accuracy_norm) == pytest.approx(
        (metrics["acc,none"], metrics["acc_norm,none"])
    )
    return result


@pytest.mark.parametrize("task", TASK_FILES)
def test_a_shipped_job_matches_lm_eval(task, checkpoint, saved):
    rng = np.random.default_rng(0)
    path = saved("data.jsonl", "\n".join(json.dumps(create_record(task, rng)) for _ in range(60)))
    assert 0 < assert_matches_lm_eval(task, checkpoint, path).choice_accuracy < 1


def test_a_pretrained_model_matches_lm_eval_on_blimp(corpora, saved):
    lines = (corpora / "blimp/wh_vs_that_with_gap.jsonl").read_text("utf-8").splitlines()
    path = saved("data.jsonl", "\n".join(lines[:64]))
    assert 0 < assert_matches_lm_eval("blimp", "EleutherAI/pythia-14m", path).choice_accuracy < 1
