"""Loading from a local mock of the Hub: an outage never selects other files, and no conversion is requested."""

import hashlib
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import huggingface_hub
import pytest
import reference
import tiny
import torch
import transformers

import lmppl

TEXTS = tiny.SENTENCES[:2]
NAME, COMMIT = "owner/model", "a" * 40


class HubHandler(BaseHTTPRequestHandler):
    """Serve `server.directory` as every repository. Paths that contain `server.failing` get status 503."""

    def do_GET(self):
        _, is_file, name = self.path.partition("/resolve/")
        path = self.server.directory / name.partition("/")[2]
        is_failing = self.server.failing is not None and self.server.failing in self.path
        status = 503 if is_failing else 200 if is_file and path.is_file() else 404
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        if not is_failing and not (status == 404 and self.server.is_mirror):
            headers |= {"X-Repo-Commit": COMMIT} | (
                {"X-Error-Code": "EntryNotFound"} if status == 404 else {}
            )
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.failing = tmp_path / "repository", None
        server.is_mirror = False  # whose 404 responses have none of the Hub's headers
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path),
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the backoff between retries
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def approx_reference(model):
    return pytest.approx(sum(reference.score_texts(model, tiny.create_tokenizer(), TEXTS)), rel=1e-5)


@pytest.fixture
def adapter(hub, checkpoint):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), config).eval()
    tuned.save_pretrained(hub.directory)
    return tuned


@pytest.mark.parametrize("failing", ["", "tokenizer"], ids=["every request", "after the config"])
def test_an_outage_does_not_give_an_adapter_the_tokenizer_of_its_base(hub, adapter, failing):
    tiny.create_tokenizer("<s> $A").save_pretrained(hub.directory)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, name)
    hub.failing = failing
    with pytest.raises(lmppl.InputError, match=r"Can't download tokenizer\.json .* Retry later"):
        lmppl.load(NAME)
    hub.failing = None
    assert lmppl.load(NAME).tokenizer.start == 1


def test_a_model_that_has_loaded_once_loads_during_an_outage(hub, adapter):
    for hub.failing in (None, ""):
        assert lmppl.evaluate(NAME, TEXTS, device="cpu").log_likelihood == approx_reference(adapter)


def test_a_plain_404_means_that_the_file_is_absent(hub, checkpoint):
    shutil.copytree(checkpoint, hub.directory, ignore=shutil.ignore_patterns("tokenizer_config.json"))
    hub.is_mirror = True
    assert lmppl.evaluate("uniform", TEXTS, tokenizer=NAME).tokens == sum(
        map(len, tiny.create_tokenizer()(TEXTS).input_ids)
    )


def test_a_subfolder_on_the_hub_is_signed_with_its_commit(hub):
    tiny.save_checkpoint(hub.directory / "step/1")
    result = lmppl.evaluate(NAME, TEXTS, device="cpu", model_kwargs={"subfolder": "step/1"})
    assert result.log_likelihood == approx_reference(tiny.create_model())
    assert result.resolved["revision"] == f"{COMMIT[:12]}+step/1"


def test_bin_weights_are_not_sent_for_conversion(hub, checkpoint, monkeypatch):
    shutil.copytree(checkpoint, hub.directory, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.create_model().state_dict(), hub.directory / "pytorch_model.bin")
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    with mock.patch.object(transformers.modeling_utils, "Thread") as start_conversion:
        assert lmppl.evaluate(NAME, TEXTS, device="cpu").log_likelihood == approx_reference(
            tiny.create_model()
        )
        assert not start_conversion.called
        assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ
        transformers.AutoModelForCausalLM.from_pretrained(NAME)
        assert start_conversion.called  # so transformers alone does request it
