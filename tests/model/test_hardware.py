"""Hardware detection, with a mock torch.cuda, mock NVIDIA device files and mock compilers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from predict_bundles import wild_bundle
from training_samples import EAGER_RUN, create_objective, create_training_config, generate_batch

from bertc.errors import UserError
from bertc.model import gpu
from bertc.model.gpu import require_usable_gpu
from bertc.model.hardware import Hardware
from bertc.settings import Run
from bertc.tasks.predict import Runner
from bertc.training import step
from bertc.training.loop import train

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def mock_gpu(tmp_path, monkeypatch):
    """A function that installs a mock GPU. Without `capability`, torch does not detect it."""
    monkeypatch.setattr(gpu, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def install_gpu(cuda, capability=None, architectures=CUDA_13):
        (tmp_path / "nvidia0").touch()
        monkeypatch.setattr(torch.version, "cuda", cuda)
        return_values = {"is_available": bool(capability), "device_count": 1, "current_device": 0}
        return_values |= {"get_device_capability": capability, "get_arch_list": architectures}
        for name, return_value in (return_values | {"get_device_name": "Fake GPU"}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, return_value=return_value: return_value)

    yield install_gpu
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.mark.parametrize(
    ("gpu_and_torch", "hint"),
    [
        ((None,), "built without CUDA. Install torch's build for CUDA:"),
        (("13.0",), "driver to 580 or later, or install torch's build for CUDA 12.6.*torch==2.13.0"),
        (("12.6",), "update the driver"),
        (("13.0", (7, 0)), "no kernels for the Fake GPU .* build for CUDA 12.6"),
        (("12.6", (12, 0), CUDA_12_6), "no kernels for the Fake GPU .* build for CUDA 13"),
    ],
    ids=["CPU build", "driver before 580", "older driver", "V100", "RTX 5090 on CUDA 12.6"],
)
def test_unusable_gpu_fails_training_and_prediction_falls_back_to_cpu(
    mock_gpu, tmp_path, gpu_and_torch, hint
):
    mock_gpu(*gpu_and_torch)
    with pytest.raises(UserError, match=rf"{hint}.*`run\.device: cpu`"):
        train(create_objective(), generate_batch, 1, create_training_config(), Run(), tmp_path / "training")
    with pytest.raises(UserError, match=hint):
        Runner(wild_bundle(), Run(device="cuda"))
    require_usable_gpu(Run(device="cpu"))
    assert Runner(wild_bundle()).apply(np.arange(9), np.array([0, 9])).is_cpu


@pytest.mark.parametrize(
    ("capability", "architectures", "dtype"),
    [
        ((6, 1), CUDA_12_6, torch.float32),
        ((7, 5), CUDA_13, torch.float32),
        ((8, 9), CUDA_13, torch.bfloat16),
        ((13, 0), CUDA_13, torch.bfloat16),
    ],
)
def test_supported_gpu_is_selected_with_cudnn_attention_disabled(mock_gpu, capability, architectures, dtype):
    mock_gpu("13.0", capability, architectures)
    require_usable_gpu(Run())
    assert Hardware.choose(Run()) == Hardware(torch.device("cuda:0"), dtype)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("capability", "dtype"), [((6, 1), torch.float32), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_tensor_cores_without_bf16_train_in_fp16(mock_gpu, capability, dtype):
    mock_gpu("12.6", capability, CUDA_12_6)
    assert Hardware.choose(Run(), training=True).dtype == dtype


def test_errors_name_missing_bf16_and_invalid_device_index(mock_gpu):
    mock_gpu("13.0", (7, 5))
    with pytest.raises(UserError, match="Fake GPU has no bf16"):
        Hardware.choose(Run(precision="bf16"))
    with pytest.raises(UserError, match="last GPU that torch sees is cuda:0"):
        require_usable_gpu(Run(device="cuda:1"))


def test_gpu_detection_uses_nvidia_smi_and_cuda_visible_devices(mock_gpu, tmp_path, monkeypatch):
    write_script(tmp_path / "nvidia-smi", "echo No devices were found; exit 6")
    require_usable_gpu(Run())
    write_script(tmp_path / "nvidia-smi", "echo 'GPU 0: Tesla T4 (UUID: GPU-1)'")
    with pytest.raises(UserError, match="has an NVIDIA GPU"):
        require_usable_gpu(Run())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    require_usable_gpu(Run())


def test_gpu_check_does_not_import_torch_without_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = (
        "import sys; from bertc.model.gpu import *; require_usable_gpu(Run()); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize(("optimizer", "uses_graph"), [("adamw", True), ("stable_adamw", False)])
def test_stable_adamw_disables_cuda_graphs(monkeypatch, optimizer, uses_graph):
    trainer, graphs = (
        step.Trainer(create_objective(), create_training_config(optimizer=optimizer), EAGER_RUN, 1),
        [],
    )
    trainer.hardware = Hardware(torch.device("cuda:0"), torch.bfloat16)
    monkeypatch.setattr(step, "estimate_max_micro_batch_size", lambda *_: 1000)
    monkeypatch.setattr(step, "CudaGraphStep", graphs.append)
    trainer._plan_micro_batches(generate_batch(0), 6)
    assert bool(graphs) == uses_graph


def test_gpu_selection_keeps_flash_backend_for_packed_attention(mock_gpu, monkeypatch):
    from torch.nn.attention import varlen

    def select_backend():
        tensor = torch.zeros(1, 1, 8)
        return varlen._select_backend(tensor, tensor, tensor, tensor, tensor, 1, [-1, -1])

    mock_gpu("13.0", (9, 0))
    monkeypatch.setattr(varlen, "_cudnn_rejection_reasons", lambda *_: [])
    monkeypatch.setattr(
        varlen, "_get_sdp_priority_order", lambda: [varlen._CUDNN_ATTENTION_BACKEND, flash_backend]
    )
    flash_backend = varlen._FLASH_ATTENTION_BACKEND
    assert select_backend() != flash_backend
    Hardware.choose(Run())
    assert select_backend() == flash_backend


@pytest.mark.parametrize("compiler", [None, 'case "$*" in *c++20*) exit 1;; esac'], ids=["none", "g++ 9"])
def test_training_is_uncompiled_without_cpp20_compiler(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv(
        "CXX", write_script(tmp_path / "g++", compiler) if compiler else str(tmp_path / "absent")
    )
    train(create_objective(), generate_batch, 2, create_training_config(), Run(device="cpu"), tmp_path)
    assert "not compiled" in (tmp_path / "train.log").read_text()


def test_compilation_error_suggests_disabling_compile(tmp_path, monkeypatch):
    def raise_compile_error(*_, **__):
        raise RuntimeError("omp.h: No such file or directory")

    monkeypatch.setenv("CXX", write_script(tmp_path / "g++", "exit 0"))
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", raise_compile_error)
    with pytest.raises(UserError, match=r"omp\.h.*`run\.compile: false`"):
        train(create_objective(), generate_batch, 2, create_training_config(), Run(device="cpu"), tmp_path)
    torch.compiler.reset()


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_prediction_is_unchanged_without_private_torch_operators(monkeypatch, precision):
    ids, bounds = np.random.default_rng(0).integers(500, size=200), np.array([0, 1, 9, 17, 200])

    def run_prediction():
        runner = Runner(wild_bundle(), Run(device="cpu", precision=precision))
        logits = runner.build_tied_head()
        return runner.encoder.blocks[0].qkv.is_mkldnn, runner.apply(ids, bounds, logits)

    is_prepacked, expected = run_prediction()
    assert is_prepacked == torch.backends.mkldnn.is_available()
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    is_prepacked, actual = run_prediction()
    assert not is_prepacked and (actual - expected).norm() < 1e-4 * expected.norm()
