"""Element types, as safetensors and torch each spell them."""

# safetensors' name: torch's name, bytes an element
_TYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "C64": ("complex64", 8),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U64": ("uint64", 8),
    "U32": ("uint32", 4),
    "U16": ("uint16", 2),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
TO_TORCH = {name: torch_name for name, (torch_name, _) in _TYPES.items()}
FROM_TORCH = {torch_name: name for name, torch_name in TO_TORCH.items()}
ITEM_SIZE = {name: size for name, (_, size) in _TYPES.items()}
FLOATS = ("F64", "F32", "F16", "BF16")  # 8-bit floats are left out: they mean nothing without their scales


def torch_name(dtype: object) -> str:
    """`bfloat16` for `torch.bfloat16`."""
    return str(dtype).removeprefix("torch.")
