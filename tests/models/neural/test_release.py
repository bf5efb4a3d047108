"""Reference counting frees a checkpoint's weights. A full garbage collection would take 0.3 s for each model."""

import gc
import weakref
from unittest import mock

import pytest
import tiny
from architectures import ARCHITECTURES, TEXTS

import lmppl
from lmppl.models.neural.loading.checkpoint import Checkpoint


@pytest.fixture
def embedding_refs():
    """Record a weak reference to the embeddings of each model that is loaded, with the garbage collector off."""
    references, load = [], Checkpoint.load

    def load_and_record(*arguments):
        model = load(*arguments)
        references.append(weakref.ref(model.get_input_embeddings().weight))
        return model

    gc.disable()
    with mock.patch.object(Checkpoint, "load", load_and_record), mock.patch("gc.collect"):
        yield references
    gc.enable()


@pytest.mark.parametrize("is_long_job", [False, True])
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gemma3_text", "bloom"])
def test_no_reference_cycle_keeps_the_weights_alive(
    request, tmp_path, embedding_refs, model_type, is_long_job
):
    if is_long_job:
        request.getfixturevalue("tuned")
    tiny.save_checkpoint(tmp_path, model_type=model_type, **ARCHITECTURES[model_type][0])
    lmppl.evaluate(tmp_path, TEXTS, window=64, reference=tmp_path, device="cpu")
    assert [reference() is None for reference in embedding_refs] == [True, True]
