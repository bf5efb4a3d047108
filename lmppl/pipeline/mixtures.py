"""Add mixtures to a job. Each member writes its log-probabilities to a file, which the mixture reads."""

import math
import tempfile
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import CONTEXT_SETTINGS, DataSettings, OutputSettings, get_setting_names
from lmppl.data.corpus import Corpus
from lmppl.data.reader import validate_corpus
from lmppl.errors import InputError
from lmppl.metrics.result import Result
from lmppl.models.mixture import MixtureMember, MixtureScorer
from lmppl.pipeline.corpus_overlap import has_common_content
from lmppl.pipeline.evaluation import Evaluation
from lmppl.pipeline.evaluation_runner import run_evaluation
from lmppl.pipeline.evaluation_store import EvaluationStore
from lmppl.utils.hashing import hash_values

_IGNORED_FOR_FITTING = OutputSettings.model_fields.keys() - {"mix"}


class MixtureCoordinator:
    """A job's mixtures: one for each corpus, of all the models that score it."""

    def __init__(self, evaluations: Sequence[Evaluation]) -> None:
        self._members: dict[Evaluation, tuple[MixtureMember, Evaluation]] = {}  # each with its mixture
        self._held_out: dict[Evaluation, Corpus] = {}  # of each mixture that is fitted
        self._held_out_by_key: dict[Hashable, Corpus] = {}  # by source and data settings
        # The fingerprint of the text behind each file of held-out scores.
        self._held_out_fingerprints: dict[Path, str] = {}
        by_corpus: dict[str, list[Evaluation]] = {}
        for evaluation in evaluations:
            if evaluation.settings.has_mixture:
                by_corpus.setdefault(evaluation.corpus.name, []).append(evaluation)
        self.mixtures = list(map(self._create_mixture, by_corpus.values()))

    @cached_property
    def _temporary_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="lmppl-")

    def close(self) -> None:
        if self.mixtures:
            self._temporary_directory.cleanup()

    def _create_mixture(self, evaluations: list[Evaluation]) -> Evaluation:
        _validate_members(evaluations)
        primary = next((e for e in evaluations if "window" in e.scorer.supported_settings), evaluations[0])
        held_out = None if primary.settings.mix is None else self._open_held_out(evaluations)
        identity_values: list[object] = [e.get_static_identity() for e in evaluations]
        identity_values.append(primary.settings.mix_weights or (held_out and held_out.compute_hash()))
        directory, members = Path(self._temporary_directory.name), []
        for index, evaluation in enumerate(evaluations, len(self._members)):
            # A model reads the held-out text once, even if it scores several corpora with the same settings.
            held_out_key = hash_values(
                [id(evaluation.scorer), id(held_out), evaluation.get_static_identity() or index]
            )
            members.append(MixtureMember(evaluation.name, directory / str(index), directory / held_out_key))
        scorer = MixtureScorer(
            primary.scorer,
            members,
            primary.settings.mix_weights,
            {"members": hash_values(identity_values)} if all(identity_values) else None,
        )
        neural_names = get_setting_names(SettingFlag.NEURAL) - get_setting_names(SettingFlag.SEQUENCE)
        settings = primary.settings.drop_values({"mix", "mix_weights", "workers", "ray", *neural_names})
        mixture = Evaluation(scorer.name, scorer, primary.corpus, settings, primary.protocol, None)
        self._members |= {
            evaluation: (member, mixture) for evaluation, member in zip(evaluations, members, strict=True)
        }
        if held_out:
            self._held_out[mixture] = held_out
        return mixture

    def _open_held_out(self, evaluations: list[Evaluation]) -> Corpus:
        """Open `--mix` with the scored corpus's settings but no limits. A dataset defaults to its validation split."""
        settings = evaluations[0].settings.drop_values({"limit", "max_tokens"})
        data_settings = settings.get_group(DataSettings)
        key = settings.get_cache_key(["mix", *DataSettings.model_fields])
        if not (corpus := self._held_out_by_key.get(key)):
            corpus = self._held_out_by_key[key] = Corpus(
                settings.mix, data_settings, implied_split="validation"
            )
            corpus.materialize()
            validate_corpus(corpus)
        if has_common_content(corpus, evaluations[0].corpus):
            raise _create_overlap_error("scored")
        without_context = corpus  # as the training text is read
        if not settings.choices:
            no_context = dict.fromkeys(CONTEXT_SETTINGS)
            without_context = corpus.with_settings(data_settings.model_copy(update=no_context))
        training_names = {"train", *get_setting_names(SettingFlag.READS_TRAINING)}
        distinct_settings = {e.settings.get_cache_key(training_names): e.settings for e in evaluations}
        for model_settings in distinct_settings.values():
            if model_settings.train is not None:
                training = Corpus.from_training_settings(model_settings).as_training_corpus(model_settings)
                if has_common_content(without_context, training):
                    raise _create_overlap_error("training")
        return corpus

    def prepare_member(
        self, evaluation: Evaluation, store: EvaluationStore | None, progress: bool
    ) -> Path | None:
        """Score the held-out text if the mixture is fitted. Return the path for the member's log-probabilities."""
        if evaluation not in self._members:
            return None
        member, mixture = self._members[evaluation]
        if store:
            member.set_path(store.get_log_probs_path(evaluation))
        held_out = None if store and mixture in store.finished else self._held_out.get(mixture)
        if held_out and member.held_out_path not in self._held_out_fingerprints:
            settings = evaluation.settings.drop_values(_IGNORED_FOR_FITTING)
            fitting = replace(evaluation, corpus=held_out, settings=settings, reference=None)
            result = run_evaluation(fitting, None, progress, None, member.held_out_path, quiet=True)
            self._held_out_fingerprints[member.held_out_path] = result.resolved["data"]
        return member.path

    def record_result(self, evaluation: Evaluation, result: Result) -> None:
        """Record a member's result, and raise the errors that only its signature reveals."""
        if evaluation not in self._members:
            return
        member, mixture = self._members[evaluation]
        if self._held_out_fingerprints.get(member.held_out_path) == result.resolved["data"]:
            raise _create_overlap_error("scored")
        for other, other_mixture in self._members.values():
            if (
                other_mixture is mixture
                and other.resolved
                and other.resolved["tokenizer"] != result.resolved["tokenizer"]
            ):
                raise _create_tokenizer_mismatch_error(other.name, member.name)
        member.mark_scored(result.resolved)


def _validate_members(evaluations: list[Evaluation]) -> None:
    first, settings = evaluations[0], evaluations[0].settings
    if settings.mix is not None and settings.mix_weights is not None:
        raise InputError("Choose one of --mix and --mix-weights.")
    if len({e.settings.get_cache_key(["mix", "mix_weights"]) for e in evaluations}) > 1:
        raise InputError(
            "The models of a mixture have different `mix` or `mix_weights`. Set it for the job or the corpus."
        )
    if len(evaluations) < 2:
        raise InputError("A mixture needs at least two models. Add one with -m, or use lmppl.compare.")
    if (weights := settings.mix_weights) and (
        len(weights) != len(evaluations) or not math.isclose(sum(weights), 1, abs_tol=1e-6)
    ):
        raise InputError(
            f"--mix-weights needs {len(evaluations)} weights, one for each model, that sum to 1. "
            f"Got {list(weights)}."
        )
    if len({e.scorer for e in evaluations}) < len(evaluations) or len({e.corpus for e in evaluations}) > 1:
        raise InputError(
            "A mixture needs one evaluation of each model for each corpus. Drop the sweep, or --mix."
        )
    for evaluation in evaluations:
        if evaluation.scorer.measure != "likelihood" or evaluation.settings.word_boundary != "leading":
            raise InputError(
                f"A mixture needs next-token probabilities, which {evaluation.name} does not give. Drop that model."
            )
        tokenizer, first_tokenizer = evaluation.scorer.tokenizer, first.scorer.tokenizer
        if tokenizer.has_fixed_vocabulary != first_tokenizer.has_fixed_vocabulary or (
            tokenizer.has_fixed_vocabulary and tokenizer.fingerprint != first_tokenizer.fingerprint
        ):
            raise _create_tokenizer_mismatch_error(first.name, evaluation.name)


def _create_overlap_error(role: str) -> InputError:
    return InputError(
        f"The text of --mix is also the {role} text, which would bias the perplexity. Pass held-out text."
    )


def _create_tokenizer_mismatch_error(first: str, second: str) -> InputError:
    return InputError(
        f"{first} and {second} score different tokens, so they can't be mixed. "
        "Fit the n-gram models with the same --tokenizer, or the same --vocabulary."
    )
