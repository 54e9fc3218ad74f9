"""Converts between the types that arrays hold and those that kernels compute in."""

import numpy as np

from softmaxx.cpu.compiler.ir import emit
from softmaxx.cpu.compiler.values import BOOL, F32, Value, intrinsic, minimum, where

_U16, _U32, _F16 = (np.dtype(name) for name in ("uint16", "uint32", "float16"))


def storage(dtype: str) -> np.dtype:
    """The type to load an element as."""
    return _U16 if dtype.endswith("bfloat16") else np.dtype(f"u{np.dtype(dtype).itemsize}")


def largest(dtype: str) -> float:
    return (2 - 2.0**-7) * 2.0**127 if dtype.endswith("bfloat16") else float(np.finfo(dtype).max)


def decode(stored: Value, dtype: str) -> Value:
    """Half types widen to float32; the rest keep their type."""
    stored = _in_byte_order(stored, dtype)
    if dtype.endswith("bfloat16"):
        return (stored.to(_U32) << 16).view(F32)
    native = np.dtype(dtype).newbyteorder("=")
    if native == BOOL:
        return stored != 0
    return _from_float16(stored) if native == _F16 else stored.view(native)


def encode(value: Value, dtype: str) -> Value:
    """A float is rounded to the nearest of `dtype`."""
    if dtype.endswith("bfloat16"):
        return _in_byte_order(_to_bfloat16(value.to(F32)), dtype)
    native = np.dtype(dtype).newbyteorder("=")
    stored = _to_float16(value.to(F32)) if native == _F16 else value.to(native).view(storage(dtype))
    return _in_byte_order(stored, dtype)


def _in_byte_order(stored: Value, dtype: str) -> Value:
    is_native = dtype == "bfloat16" if dtype.endswith("bfloat16") else np.dtype(dtype).isnative
    return stored if is_native else intrinsic("bswap", stored)


def _round_off(bits: Value, dropped: int) -> Value:
    """Shift right, rounding to nearest and ties to even."""
    return (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped


def _to_bfloat16(value: Value) -> Value:
    return where(value != value, 0x7FC0, _round_off(value.view(_U32), 16)).to(_U16)


def _from_float16(stored: Value) -> Value:
    if emit.isa.converts_float16:
        return stored.view(_F16).to(F32)
    bits = stored.to(_U32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.view(F32) * 2.0**112).view(_U32)
    return (where(magnitude >= 0x7C00 << 13, magnitude | 0xFF << 23, finite) | (bits & 0x8000) << 16).view(F32)


def _to_float16(value: Value) -> Value:
    if emit.isa.converts_float16:
        return value.to(_F16).view(_U16)
    magnitude = minimum(2.0**16, abs(value))
    subnormal = (magnitude + 0.5).view(_U32) & 0x7FF  # next to 0.5, float32 has the spacing of these
    normal = _round_off(magnitude.view(_U32) - (112 << 23), 13)
    bits = where(value != value, 0x7E00, where(magnitude < 2.0**-14, subnormal, normal))
    return (bits | value.view(_U32) >> 16 & 0x8000).to(_U16)
