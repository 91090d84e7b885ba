"""Prediction for every task: running an encoder over texts of any length, and the predictors' base class."""

import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, cast, get_args

import numpy as np
from numpy.typing import NDArray

from bertc.bundles.bundle import Bundle, Card, load_bundle
from bertc.bundles.onnx_encoder import OnnxEncoder
from bertc.errors import UserError
from bertc.model.arrays import Array, Layer, gelu, to_numpy
from bertc.model.packing import Packing
from bertc.settings import Run
from bertc.settings.training import DEVICES
from bertc.text.han import ragged_arange
from bertc.text.scripts import is_traditional_vocabulary
from bertc.text.windows import compute_token_windows

CPU_BATCH_TOKENS = 512
GPU_BATCH_TOKENS = 16_384
GPU_ROW_TOKENS = 128

Precision = Literal["auto", "bf16", "fp32"]
HiddenStates = Iterator[tuple[NDArray[np.int64], Array]]
"""Batches of [tokens] indices and their [tokens, width] hidden states."""


class Runner:
    """Runs an encoder and a head over texts. It holds no state between calls, so it is thread-safe.

    `xp` is its array module: numpy for an ONNX bundle, and otherwise torch, which is imported only then.
    """

    def __init__(self, bundle: Bundle, run: Run | None = None) -> None:
        run = run or Run()
        self.window: int = bundle.info["window"]
        self._head, self._han_ids = bundle.head, bundle.tokenizer.han_ids
        self.xp: Any = np
        self.device: Any = "cpu"
        self.dtype: Any = np.float32
        self.encoder: Any = bundle.encoder
        self._encode, self._make_batches = self.encoder, _batch_equal_lengths
        self.requested_layers: dict[str, Any] = {}
        """The output layers that a task has requested. An ONNX export contains only these."""
        if isinstance(self.encoder, OnnxEncoder):
            if run.device.startswith("cuda"):
                raise UserError(
                    "An ONNX bundle runs on the CPU. For a GPU, use the bundle that it was made from."
                )
            return
        import torch

        from bertc.model.hardware import Hardware

        hardware = Hardware.choose(run)
        self.xp, self.device, self.dtype = torch, hardware.device, hardware.dtype
        self.encoder = self.encoder.copy_for_inference(self.device, self.dtype)
        self._encode = torch.inference_mode()(self.encoder.__call__)
        if hardware.is_gpu:
            self._make_batches = _batch_packed
        elif self.encoder.is_packing_invariant:
            self._make_batches = _batch_concatenated

    def to_device(self, values: NDArray) -> Array:
        """Return `values` as an `xp` array on the runner's device."""
        return self.xp.asarray(values, device=self.device)

    def linear(self, weight: Array, bias: Array | None = None) -> Layer:
        """Return an fp32 linear layer. Unlike torch's, its result for a row is independent of other rows."""
        if self.xp is np:
            return lambda inputs: inputs @ weight.T + (0 if bias is None else bias)
        from bertc.model.inference import InferenceLinear

        return InferenceLinear(weight, bias, self.device, self.xp.float32)

    def build_head(self, *names: Sequence[str]) -> Any:
        """Return the task's head, from its tensors `NAME.weight` and `NAME.bias`, or None if they are absent.

        Each argument is one layer, followed by GELU unless it is the last. The outputs of a layer's names are
        concatenated.
        """
        if self.xp is np and self.encoder.head:
            return self.encoder.head
        layer_keys = []
        for layer in names:
            weights = [key for name in layer for key in (f"{name}.weight", name) if key in self._head]
            if not weights:
                return None
            layer_keys.append([weights, [key for name in layer if (key := f"{name}.bias") in self._head]])
        self.requested_layers["head"] = layer_keys
        first_layer, *later_layers = (
            self.linear(*(self.xp.concat([self._head[key] for key in keys]) for keys in layer if keys))
            for layer in layer_keys
        )

        def apply_head(hidden: Array) -> Array:
            outputs = first_layer(hidden)
            for layer in later_layers:
                outputs = layer(gelu(outputs))
            return outputs

        return apply_head

    def build_tied_head(self) -> Layer:
        """Return the fp32 layer from [tokens, width] hidden states to [tokens, vocabulary] logits."""
        self.requested_layers["logits"] = None
        return self.encoder.build_inference_head(self.device, self.xp.float32)

    def build_han_head(self) -> Layer:
        """Return the layer from [tokens, width] states to Han logits only, in the encoder's precision."""
        self.requested_layers["han_logits"] = self._han_ids
        return self.encoder.build_inference_head(self.device, self.dtype, self._han_ids)

    def iter_hidden_states(self, ids: NDArray[np.integer], bounds: NDArray[np.integer]) -> HiddenStates:
        """Yield batches of [tokens] indices into `ids` and their [tokens, width] hidden states.

        Each token is yielded once. Each sequence between `bounds` is encoded independently, in overlapping
        windows if it is long.
        """
        ids, windows = ids.astype(np.int64), compute_token_windows(bounds, self.window)
        sizes = windows[:, 1] - windows[:, 0]
        make_batches = self._make_batches if len(sizes) > 1 else _batch_equal_lengths
        for window_indices, packing in make_batches(sizes) if len(sizes) else ():
            start, end, output_start, output_end = windows[window_indices].T
            lengths = end - start
            token_indices = ragged_arange(start, lengths)
            is_output = (token_indices >= output_start.repeat(lengths)) & (
                token_indices < output_end.repeat(lengths)
            )
            if packing:
                hidden = self._encode(
                    *self.to_device(np.stack([packing.scatter_values(ids[token_indices]), packing.positions]))
                )
            else:
                hidden = self._encode(
                    self.to_device(ids[token_indices].reshape(len(window_indices), -1)), None
                )
            hidden = hidden.reshape(-1, hidden.shape[-1])
            if packing or not is_output.all():
                hidden = hidden[
                    self.to_device(packing.slots[is_output] if packing else np.flatnonzero(is_output))
                ]
            yield token_indices[is_output], hidden

    def apply(
        self, ids: NDArray[np.integer], bounds: NDArray[np.integer], head: Layer | None = None
    ) -> Array:
        """Return [tokens, width] hidden states, or the [tokens, outputs] result of `head` for them.

        With a `head`, only one batch of hidden states is in memory at a time.
        """
        results = None
        for tokens, hidden in self.iter_hidden_states(ids, bounds):
            rows = head(hidden) if head else hidden
            if results is None:
                results = self.xp.empty((len(ids), *rows.shape[1:]), dtype=rows.dtype, device=self.device)
            results[self.to_device(tokens)] = rows
        if results is None:
            # A transformers tokenizer may produce no tokens. A dummy token gives the output's shape.
            return self.apply(np.zeros(1, np.int64), np.arange(2), head)[:0]
        return results

    def compute_logits(self, ids: NDArray[np.integer], bounds: NDArray[np.integer], head: Layer) -> NDArray:
        """Return the [tokens, outputs] result of `head` as a numpy array."""
        return to_numpy(self.apply(ids, bounds, head))


Layout = Iterator[tuple[NDArray[np.int64], Packing | None]]
"""Batches of window indices, each with its packing. Without a packing, each window is one row."""


def _batch_equal_lengths(lengths: NDArray[np.int64]) -> Layout:
    """Yield batches of windows of equal length.

    Nothing is padded or masked, so attention has the same shape as for a single window. In a packed row, a
    window's offset would change the floating-point rounding.
    """
    order = lengths.argsort(kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        batch_size = max(1, CPU_BATCH_TOKENS // int(lengths[group[0]]))
        for start in range(0, len(group), batch_size):
            yield group[start : start + batch_size], None


def _batch_concatenated(lengths: NDArray[np.int64]) -> Layout:
    """Yield single-row batches whose windows are sorted by length, which minimises attention calls."""
    order = lengths.argsort(kind="stable")
    batch_indices = (lengths[order].cumsum() - 1) // CPU_BATCH_TOKENS
    for window_indices in np.split(order, np.flatnonzero(np.diff(batch_indices)) + 1):
        sizes = lengths[window_indices]
        positions = ragged_arange(0, sizes)
        yield (
            window_indices,
            None if sizes[0] == sizes[-1] else Packing(positions[None], np.arange(len(positions))),
        )


def _batch_packed(lengths: NDArray[np.int64]) -> Layout:
    """Yield batches of packed rows. They are large, to amortise the GPU's kernel launch overhead."""
    batch_indices = (lengths.cumsum() - 1) // GPU_BATCH_TOKENS
    for window_indices in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(batch_indices)) + 1):
        sizes = lengths[window_indices]
        yield (
            window_indices,
            Packing.from_lengths(sizes, int(np.clip(GPU_ROW_TOKENS, sizes.max(), sizes.sum()))),
        )


class Predictor:
    """The base class of the public predictors, such as `Corrector`."""

    kind: ClassVar[str]
    """The kind of bundle that the predictor requires."""
    card: ClassVar[Card]

    def __init__(self, bundle: Bundle, run: Run | None = None) -> None:
        self.tokenizer = bundle.tokenizer
        self.runner = Runner(bundle, run)
        self.simplifies = not (
            bundle.info.get("traditional") or is_traditional_vocabulary(self.tokenizer.id_to_token)
        )
        """Whether a corrector or tagger converts Traditional input. One trained on such text does not."""

    @classmethod
    def get_argument_names(cls) -> tuple[list[str], set[str]]:
        """Return the names of the required text arguments of `predict`, in order, and of its options."""
        _, *parameters = inspect.signature(cast(Any, cls).predict).parameters.values()
        required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        return required, {parameter.name for parameter in parameters}.difference(required)

    @classmethod
    def from_pretrained(cls, name: str | Path, device: str = "auto", precision: Precision = "auto") -> Self:
        """Return a predictor for a directory or hub id. `auto` is a GPU, then int8, bf16 or fp32."""
        run = build_run_settings(device, precision)
        return cls(load_bundle(name, cls.kind, run=run), run)


def to_text_list(text: str | Iterable[str]) -> list[str]:
    """Return one text or several as a list. Raise `UserError` if an item is not a str."""
    texts = [text] if isinstance(text, str) else list(text)
    for index, item in enumerate(texts):
        if not isinstance(item, str):
            raise UserError(f"Item {index} is a {type(item).__name__}, not a str. Use '' for a missing text.")
    return texts


def build_run_settings(device: str, precision: Precision) -> Run:
    """Return the validated run settings for `device` and `precision`."""
    if not re.fullmatch(DEVICES, str(device)):
        raise UserError(f"The device must be auto, cpu, cuda or cuda:N, not {device}.")
    if precision not in get_args(Precision):
        raise UserError(f"The precision must be auto, bf16 or fp32, not {precision}.")
    return Run(device=str(device), precision=precision)


def to_text_pairs(first: str | Iterable[str], second: str | Iterable[str]) -> list[tuple[str, str]]:
    """Return pairs of texts. Two lists are zipped, and a single text is paired with every item of a list."""
    left, right = to_text_list(first), to_text_list(second)
    if isinstance(first, str):
        left *= len(right)
    elif isinstance(second, str):
        right *= len(left)
    if len(left) != len(right):
        raise UserError(
            f"One list has {len(left):,} texts and the other {len(right):,}. Give two lists of the same "
            "length, or a list and one text."
        )
    return list(zip(left, right, strict=True))
