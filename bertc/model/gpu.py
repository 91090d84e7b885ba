"""Checking whether torch can use the NVIDIA GPU, and what to install if it cannot.

With `run.device: auto`, torch is imported only if a GPU exists, so the check is fast enough to run before the
first job.
"""

import os
import re
import subprocess
from pathlib import Path

from bertc.errors import UserError
from bertc.settings import Run

DEVICE_DIRECTORY = Path("/dev")
INSTALL_PAGE = "https://pytorch.org/get-started/locally/"
CUDA_12_TORCH_VERSION = "2.13.0"
"""The latest supported torch with a CUDA 12 build."""


def require_usable_gpu(run: Run) -> None:
    """Raise `UserError` if training would fail on the GPU or leave it idle, unless `run.device` is `cpu`."""
    if run.device == "cpu" or (run.device == "auto" and not _has_nvidia_gpu()):
        return
    if diagnosis := diagnose_gpu(run.device):
        raise UserError(f"{diagnosis} To train on the CPU, which is far slower, set `run.device: cpu`.")


def diagnose_gpu(device: str) -> str | None:
    """Return why torch cannot use `device` (`auto`, `cuda` or `cuda:N`) and how to fix it, or None."""
    import torch

    def format_install_hint(build: str) -> str:
        version, condition = torch.__version__.partition("+")[0], ""
        if build == "CUDA 12.6":
            version, condition = CUDA_12_TORCH_VERSION, " That build needs Python 3.14."
        return (
            f"torch's build for {build}: `pip install --force-reinstall torch=={version} --index-url "
            f"ADDRESS`, with the address that {INSTALL_PAGE} gives for it.{condition}"
        )

    if not torch.cuda.is_available():
        if not _has_nvidia_gpu():
            return f"The device is set to {device}, but torch sees no CUDA GPU."
        symptom = "This machine has an NVIDIA GPU, but torch can't use it"
        if torch.version.cuda is None:
            return f"{symptom}: this torch is built without CUDA. Install {format_install_hint('CUDA')}"
        cause = f"{symptom}. Most often the NVIDIA driver is too old for its CUDA {torch.version.cuda}"
        if torch.version.cuda.startswith("12."):
            return f"{cause}. Check `nvidia-smi`, and update the driver."
        return f"{cause}. Update the driver to 580 or later, or install {format_install_hint('CUDA 12.6')}"
    index = int(device.removeprefix("cuda:")) if ":" in device else torch.cuda.current_device()
    if index >= (device_count := torch.cuda.device_count()):
        return f"The device is set to {device}, but the last GPU that torch sees is cuda:{device_count - 1}."
    major, minor = torch.cuda.get_device_capability(index)
    if torch.version.hip or _has_kernels(torch.cuda.get_arch_list(), 10 * major + minor):
        return None
    return (
        f"This torch has no kernels for the {torch.cuda.get_device_name(index)} (compute capability "
        f"{major}.{minor}). Install {format_install_hint('CUDA 12.6' if major < 10 else 'CUDA 13')}"
    )


def _has_kernels(architectures: list[str], capability: int) -> bool:
    """Binaries for `sm_80` run on later GPUs of that generation, and PTX (`compute_80`) on any later GPU."""
    targets = [
        (kind, int(target_capability))
        for kind, target_capability in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))
    ]
    return not targets or any(
        target_capability <= capability and (kind == "compute" or target_capability // 10 == capability // 10)
        for kind, target_capability in targets
    )


def _has_nvidia_gpu() -> bool:
    """Return whether the driver reports a GPU that CUDA_VISIBLE_DEVICES does not hide."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if any(DEVICE_DIRECTORY.glob("nvidia[0-9]*")):
        return True
    # WSL has no such device files, and Linux creates them only when a program first uses the GPU.
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"GPU 0" in listing.stdout
