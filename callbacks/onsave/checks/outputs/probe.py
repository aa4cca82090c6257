"""One forward pass on a short fixed input, with test weights in place of the model's own.

A test weight follows from its name and shape alone. So two processes can give two models the same weights without
reading, gathering or copying the real ones, and a fresh LoRA is not zero.
"""

import inspect
import random
import time
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from onsave.checkpoints.layout import ADAPTER_PREFIX

PEFT_WRAPPERS = ("base_layer", "original_module", "token_adapter")  # PEFT inserts these into the base's tensor names
TOO_SLOW = "the comparison took too long"
_ROWS, _TOKENS = 3, 24
_FIRST_IDS, _LAST_IDS = 1000, 4  # special tokens are at the start of a vocabulary, and added ones at its end
_MEDIA = ("image", "video", "audio", "vision")
_PERIOD = 262_139  # of the random numbers. It is prime, so the rows of a matrix differ
_ALIGNMENT = 64  # elements. Fused kernels need aligned addresses
_OFFSETS = 4093  # how many places a weight can start at
_SMALL = 1 << 20  # elements

Weight = tuple[str, tuple[int, ...]]  # a parameter's name without PEFT's wrappers, and its shape


@dataclass(frozen=True, kw_only=True)
class Probe:
    """All that two models must be given to compute the same."""

    inputs: dict[str, torch.Tensor]
    weights: dict[Weight, str]  # the name from which each one's values follow. Tied weights have the same
    scale: float  # of the test weights
    deadline: float  # on the clock of `time.monotonic`
    device: str
    dtype: torch.dtype = torch.float32
    noise: float = 0  # a relative error to add to the weights, to measure how much rounding changes the output


@dataclass(frozen=True)
class ProbeOutput:
    values: torch.Tensor  # the logits, or else the model's first output
    used_16_bits: bool  # for any value on the way


def plain_name(name: str) -> str:
    return ".".join(part for part in name.removeprefix(ADAPTER_PREFIX).split(".") if part not in PEFT_WRAPPERS)


def weights_of(model: nn.Module) -> dict[Weight, str]:
    first = {id(value): plain_name(name) for name, value in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {(plain_name(name), tuple(value.shape)): first[id(value)] for name, value in every}


def weight_scale(model: nn.Module) -> float:
    """The size of test weights that keeps the activations of this model near 1."""
    widths = Counter(each.shape[-1] for each in model.parameters() if each.dim() == 2 and each.shape[-1] >= 8)
    return float(max(widths, key=lambda width: (widths[width], width), default=64) ** -0.5)


def is_text_model(model: Any) -> bool:
    """Whether tokens alone are enough input for this model of transformers. They are not for Whisper or CLIP."""
    has_other_towers = any(hasattr(model.config, f"{kind}_config") for kind in _MEDIA)
    return model.main_input_name == "input_ids" and (model.can_generate() or not has_other_towers)


def fixed_inputs(model: Any) -> dict[str, torch.Tensor]:
    """Tokens or an image, for a model of transformers. A multimodal model gets only tokens, as in a benchmark."""
    generator, config = torch.Generator().manual_seed(0), model.config.get_text_config()
    if "input_ids" not in inspect.signature(model.forward).parameters:
        size = config.image_size if isinstance(getattr(config, "image_size", None), int) else 224
        return {"pixel_values": torch.randn(1, config.num_channels, size, size, generator=generator)}
    rows = _ROWS if model.can_generate() else 1  # a classifier without a padding token takes only one
    positions = getattr(config, "max_position_embeddings", None) or 0
    length = min(_TOKENS, positions // 2) if positions > 1 else _TOKENS
    low = torch.randint(min(config.vocab_size, _FIRST_IDS), (rows, length), generator=generator)
    # A model can have several tables of tokens. An id must be in each.
    sizes = [size for name, size in vars(config).items() if "vocab_size" in name and isinstance(size, int)]
    end = min([config.vocab_size, *(size for size in sizes if size >= _FIRST_IDS)])
    tokens = torch.where(torch.arange(length) % 2 == 0, low, torch.randint(end, low.shape, generator=generator))
    last = min(_LAST_IDS, length // 2, end)
    tokens[:, 1 : 1 + last] = torch.arange(end - last, end)  # in every row, because the median row is compared
    for name, value in vars(model.config).items():
        if name.startswith(_MEDIA) and name.endswith(("token_id", "token_index")) and isinstance(value, int):
            tokens = torch.where(tokens == value, low, tokens)  # it stands for an input that is not there
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return inputs | ({"decoder_input_ids": low.flip(1)} if model.config.is_encoder_decoder else {})


def run_probe(model: nn.Module, probe: Probe, weights: Mapping[int, str]) -> ProbeOutput:
    """Run the model. This replaces the model's tensors, and sets it to eval mode.

    `weights` has the name from which each parameter's values follow, by its id.
    """
    device = torch.device(probe.device)
    _replace_tensors(model, probe, weights)
    inputs = {name: _moved(value, probe) for name, value in _arguments(model, probe.inputs).items()}
    precision = _NoAutocast(device.type) if probe.dtype is torch.float32 else nullcontext()
    with (
        fixed_random_state(device),
        nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device),
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.compiler.set_stance("force_eager"),  # a graph for this input would change how the next is compiled
        precision,
        _OperatorWatch(probe.deadline) as operators,
    ):
        output = model(**inputs)
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    for value in tree_leaves([logits, output]):
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() > 1:
            return ProbeOutput(value.float().cpu(), operators.used_16_bits)
    raise ValueError("its forward returned no logits")


@contextmanager
def fixed_random_state(device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the block, and restore them and those of Python and NumPy after it."""
    python, numpy = random.getstate(), np.random.get_state()
    others = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
            torch.default_generator.manual_seed(0)
            if others:
                torch.get_device_module(device).set_rng_state(
                    torch.Generator(device).manual_seed(0).get_state(), device
                )
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _arguments(model: nn.Module, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A user's `forward` may take no attention mask."""
    known = inspect.signature(type(model).forward).parameters
    return {name: value for name, value in inputs.items() if name != "attention_mask" or name in known}


def _replace_tensors(model: nn.Module, probe: Probe, weights: Mapping[int, str]) -> None:
    parameters = list(model.parameters())
    values = _TestWeights([parameter.shape for parameter in parameters], probe)
    new = {id(each): nn.Parameter(values.of(weights[id(each)], each.shape), requires_grad=False) for each in parameters}
    for module in model.modules():
        state = vars(module)
        # Copies, because a forward pass may change them in place.
        state.update({name: _moved(value, probe) for name, value in state.items() if _is_small_tensor(value)})
        state.update(
            training=False,
            _parameters={name: new.get(id(value)) for name, value in module._parameters.items()},
            _buffers={
                name: value if value is None else _moved(value, probe) for name, value in module._buffers.items()
            },
        )


def _is_small_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and not value.is_meta and value.numel() <= _SMALL


def _moved(tensor: torch.Tensor, probe: Probe) -> torch.Tensor:
    return tensor.detach().to(probe.device, probe.dtype if tensor.is_floating_point() else None, copy=True)


class _TestWeights:
    """All matrices are views of one array, so the memory is that of the largest, whatever the size of the model."""

    def __init__(self, shapes: list[torch.Size], probe: Probe) -> None:
        generator = torch.Generator().manual_seed(0)
        numbers, errors = torch.randn(2, _PERIOD, generator=generator, dtype=torch.float32, device="cpu")
        self._scale = probe.scale
        size = max(map(self._extent, shapes), default=0) + _OFFSETS * _ALIGNMENT
        block = (numbers * self._scale * (1 + probe.noise * errors)).to(probe.device, probe.dtype)
        self._array = block.repeat(size // _PERIOD + 1)

    def of(self, name: str, shape: torch.Size) -> torch.Tensor:
        start = zlib.crc32(name.encode()) % _OFFSETS * _ALIGNMENT
        part = self._array[start : start + self._extent(shape)]
        if self._are_experts(shape):
            return part.as_strided(shape, (_ALIGNMENT, shape[2], 1))
        if len(shape) > 1:
            return part.view(shape).clone() if shape.numel() <= _SMALL else part.view(shape)
        return part.view(shape) * (0.1 / self._scale) + (0 if name.endswith("bias") else 1)  # such as a norm's gain

    def _extent(self, shape: torch.Size) -> int:
        return shape[1:].numel() + shape[0] * _ALIGNMENT if self._are_experts(shape) else shape.numel()

    @staticmethod
    def _are_experts(shape: torch.Size) -> bool:
        """Whether it is a large stack of matrices. Those overlap in the array."""
        return len(shape) == 3 and shape.numel() > _SMALL and shape[1:].numel() > _ALIGNMENT


class _NoAutocast(TorchFunctionMode):
    """Turns mixed precision off, also where `forward` itself turns it on. Its rounding would hide small differences."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch.set_autocast_enabled(self._device_type, False)
        return function(*args, **(kwargs or {}))


class _OperatorWatch(TorchDispatchMode):
    """Notes results in 16 bits, and stops what would harm training. A collective would hang: only one rank is here."""

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self._deadline, self.used_16_bits = deadline, False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError(TOO_SLOW)
        # On a GPU, an index that is out of range would end the training too.
        if function is torch.ops.aten.embedding.default and (args[1] >= len(args[0])).any():
            raise IndexError("a test token has no embedding")
        if "nll_loss" in function.name() and (args[1] >= args[0].shape[min(1, args[0].dim() - 1)]).any():
            raise IndexError("a test label is not one of the classes")
        if "c10d" in function.namespace:
            raise RuntimeError("its forward communicates with other ranks, also in eval mode")
        result = function(*args, **(kwargs or {}))
        self.used_16_bits |= isinstance(result, torch.Tensor) and result.dtype in (torch.bfloat16, torch.float16)
        return result
