"""Tensors of every kind that the way to and from a device tells apart."""

import torch

_DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "int8", "uint16", "int64", "complex64"]


def assortment(device, seed=0):
    """Their bits are random, so some are NaNs of all sorts."""
    generator = torch.Generator().manual_seed(seed)

    def noise(dtype, *shape):
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        made = torch.randint(256, (nbytes,), dtype=torch.uint8, generator=generator)
        return made.to(device).view(dtype).view(shape)

    state = {}
    for name in _DTYPES:
        for size in (1, 7, 5000, 300_000):
            state[f"{name}-{size}"] = noise(getattr(torch, name), size)
        state[f"{name}-scalar"] = noise(getattr(torch, name))
    return state | {
        "on the host": noise(torch.float32, 100).cpu(),
        "mask": noise(torch.uint8, 33) > 127,
        "empty": torch.empty(0, 3, device=device),
        "several batches": noise(torch.float32, 4_000_001),
        "transposed": noise(torch.bfloat16, 700, 900).T,
        "long rows": noise(torch.float32, 200_000, 2).T,
        "sliced": noise(torch.float32, 40, 40)[3:30:2, 5:9],
        "channels last": noise(torch.float32, 8, 6, 3, 3).contiguous(memory_format=torch.channels_last),
        "conjugated": torch.randn(50_000, dtype=torch.complex64, generator=generator).to(device).conj(),
    }


def blank(state):
    """Other tensors with the same strides and devices."""
    made = {key: torch.empty_like(tensor) for key, tensor in state.items()}
    for tensor in made.values():
        tensor.untyped_storage().fill_(0)
    return made
