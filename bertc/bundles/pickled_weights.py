"""Read `pytorch_model.bin` without executing code from it."""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bertc.errors import UserError

_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def load_pickled_weights(path: Path) -> dict[str, Tensor]:
    """Return the state dict that `torch.save` wrote to `path`. Raises UserError for any other content."""
    try:
        if zipfile.is_zipfile(path):
            state = torch.load(path, "cpu", weights_only=True)
        else:
            state = _load_legacy_format(path)
    except Exception:  # No narrower base class, and the messages recommend an unsafe load.
        state = None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise UserError(
            f"{path} is damaged, or holds something other than tensors, which bertc never loads. Fetch it "
            "again, or ask its authors for safetensors."
        )
    return state


class _TensorView(NamedTuple):
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _LayoutUnpickler(pickle.Unpickler):
    """Unpickles each tensor as a `_TensorView`. A pickle can reach no importable object but OrderedDict."""

    def __init__(self, file: io.BufferedReader) -> None:
        super().__init__(file, encoding="utf-8")
        self.storage_dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _TensorView(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch" | "torch.cuda", _ if name in _STORAGE_DTYPES:
                return name
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")

    def persistent_load(self, identifier: Any) -> str:
        _, storage_type, key, _device, _element_count, parent_view = identifier
        if parent_view is not None:
            raise pickle.UnpicklingError("Views of storages are not supported")
        self.storage_dtypes[key] = _STORAGE_DTYPES[storage_type]
        return key


def _load_legacy_format(path: Path) -> dict[str, Tensor]:
    """Read the format of torch before 1.6, which torch 2.16 rejects under `weights_only`.

    It has five pickles: a magic number, a version, system information, the object and its storage keys.
    Each storage follows as an int64 element count and the elements, in little-endian order.
    """
    with path.open("rb") as file:
        unpicklers = [_LayoutUnpickler(file) for _ in range(5)]
        *_, views, storage_keys = (unpickler.load() for unpickler in unpicklers)
        storages = {}
        for key in storage_keys:
            dtype = unpicklers[3].storage_dtypes[key]
            byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
            if file.tell() + byte_count > path.stat().st_size:
                raise EOFError(f"Storage {key} ends after the file")
            storages[key] = torch.frombuffer(bytearray(file.read(byte_count)), dtype=dtype)
    if any(math.prod(view.shape) > len(storages[view.storage_key]) for view in views.values()):
        raise ValueError("A tensor has more elements than its storage")
    return {
        name: storages[view.storage_key].as_strided(view.shape, view.strides, view.offset)
        for name, view in views.items()
    }
