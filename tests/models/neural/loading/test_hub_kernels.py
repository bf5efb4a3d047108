"""No library downloads a kernel from the Hub unless remote code is trusted. A mock replaces the download."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import tiny
import torch
import transformers
from expected_scores import TEXTS, compute_expected_score
from safetensors.torch import save_file
from transformers.integrations import hub_kernels
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

import lmppl
from lmppl.models.neural.loading.hub_kernels import block_hub_kernels

kernels = pytest.importorskip("kernels")

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def download_kernel(monkeypatch):
    download = mock.Mock(side_effect=ValueError("the download has begun"))
    monkeypatch.setattr(kernels, "get_kernel", download)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", download)
    return download


@pytest.fixture
def supported_device(monkeypatch):
    """Skip the check by which transformers dequantizes on a device that can't run the kernels."""
    for method in ("fp8", "mxfp4"):
        monkeypatch.setattr(AUTO_QUANTIZER_MAPPING[method], "validate_environment", lambda *_, **__: None)


def update_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def save_block_fp8_checkpoint(directory):
    """Return the model with the dequantized weights."""
    model = tiny.create_model()
    tensors = model.state_dict()
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        weight = model.get_parameter(key)
        scales = 0.002 + 0.002 * torch.rand(weight.shape[0] // 16, weight.shape[1] // 16)
        expanded_scales = scales.kron(torch.ones(16, 16))
        tensors[key] = (weight / expanded_scales).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = scales
        weight.copy_(tensors[key].float() * expanded_scales)
    save_file(tensors, tiny.save_checkpoint(directory, model) / "model.safetensors", {"format": "pt"})
    update_config(directory, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return model


@torch.no_grad()
def save_mxfp4_checkpoint(directory):
    """Return the model with the dequantized weights."""
    model = tiny.create_model("gpt_oss", intermediate_size=32, head_dim=8, num_local_experts=4)
    tensors = model.state_dict()
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = tensors.pop(key).mT  # [experts, out_features, 32], so each row is one block
        codes = torch.randint(16, weight.shape)
        exponents = torch.randint(-5, -2, (*weight.shape[:2], 1))
        weight.copy_(FP4_VALUES[codes] * 2.0**exponents)
        tensors[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()[:, :, None]
        tensors[f"{key}_scales"] = (127 + exponents).byte()
    save_file(tensors, tiny.save_checkpoint(directory, model) / "model.safetensors", {"format": "pt"})
    update_config(directory, quantization_config={"quant_method": "mxfp4"})
    return model


@pytest.mark.parametrize("save_checkpoint", [save_block_fp8_checkpoint, save_mxfp4_checkpoint])
def test_a_method_with_hub_kernels_is_dequantized(
    tmp_path, supported_device, download_kernel, save_checkpoint
):
    model = save_checkpoint(tmp_path)
    result = lmppl.evaluate(tmp_path, TEXTS, device="cpu")
    assert result.log_likelihood == compute_expected_score(model)
    assert ["--trust-remote-code allows them" in note for note in result.notes] == [True]
    assert result.resolved["revision"].endswith("+dequantized")
    download_kernel.assert_not_called()


@pytest.mark.parametrize("save_checkpoint", [save_block_fp8_checkpoint, save_mxfp4_checkpoint])
def test_a_trusted_checkpoint_may_download_its_kernel(tmp_path, supported_device, save_checkpoint):
    save_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="the download has begun"):
        lmppl.evaluate(tmp_path, TEXTS, device="cpu", trust_remote_code=True)


def test_an_attention_kernel_in_the_config_is_rejected(checkpoint, tmp_path, download_kernel):
    update_config(shutil.copytree(checkpoint, tmp_path / "model"), attn_implementation="owner/kernel")
    with pytest.raises(lmppl.InputError, match=r"Hub kernel owner/kernel.*--trust-remote-code"):
        lmppl.load(tmp_path / "model")
    download_kernel.assert_not_called()


@pytest.mark.parametrize("method_name", ["__init__", "forward"])
def test_a_kernel_that_a_layer_requests_is_rejected(checkpoint, download_kernel, method_name):
    layer_class = sys.modules[transformers.LlamaModel.__module__].LlamaMLP
    with (
        mock.patch.object(layer_class, method_name, lambda *_: kernels.get_kernel("owner/kernel")),
        pytest.raises(lmppl.InputError, match="Hub kernel owner/kernel"),
    ):
        lmppl.load(checkpoint)
    download_kernel.assert_not_called()


def test_other_threads_and_later_calls_may_download_kernels(download_kernel):
    download_kernel.side_effect = None
    with block_hub_kernels("model"), ThreadPoolExecutor(1) as pool:
        get_kernel = kernels.get_kernel
        pool.submit(get_kernel, "owner/first").result()
    get_kernel("owner/second", version=1)
    assert download_kernel.call_args_list == [mock.call("owner/first"), mock.call("owner/second", version=1)]
