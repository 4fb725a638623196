"""The state that each kind of recurrent layer keeps, in the shapes that transformers builds."""

from __future__ import annotations

from kvflow.model.hf.fields import Fields
from kvflow.model.hf.shapes import State


def _delta(key_heads: int, key_dim: int, heads: int, dim: int, kernel: int) -> State:
    conv = (2 * key_heads * key_dim + heads * dim, kernel)
    return State((conv,), ((heads, key_dim, dim),), key_heads, 2 * key_dim)


def gated_delta(fields: Fields) -> State:
    keys = fields.count("linear_num_key_heads"), fields.count("linear_key_head_dim")
    values = fields.count("linear_num_value_heads"), fields.count("linear_value_head_dim")
    return _delta(*keys, *values, fields.count("linear_conv_kernel_dim"))


def kimi_delta(fields: Fields) -> State:
    nested = fields.section("linear_attn_config")
    heads, dim, kernel = (
        nested.count_or_none(inner) or fields.count(outer)
        for inner, outer in (
            ("num_heads", "linear_num_heads"),
            ("head_dim", "linear_head_dim"),
            ("short_conv_kernel_size", "linear_conv_kernel_dim"),
        )
    )
    return _delta(heads, dim, heads, dim, kernel)


def _inner_size(fields: Fields) -> int:
    stated = fields.count_or_none("mamba_d_ssm")
    return stated or fields.count("expand") * fields.count("hidden_size")


def mamba(fields: Fields) -> State:
    inner = _inner_size(fields)
    return State(((inner, fields.count("conv_kernel")),), ((inner, fields.count("state_size")),))


def mamba2(fields: Fields) -> State:
    heads, groups = fields.count("mamba_num_heads"), fields.count("n_groups")
    size = fields.count("state_size")
    if fields.get("mamba_head_dim") == "auto":
        dim = _inner_size(fields) // heads
    else:
        dim = fields.count("mamba_head_dim")
    conv = (heads * dim + 2 * groups * size, fields.count("conv_kernel"))
    return State((conv,), ((heads, dim, size),), groups, 2 * size)


def short_convolution(fields: Fields) -> State:
    return State(((fields.count("hidden_size"), fields.count("conv_l_cache")),))


def lightning(fields: Fields) -> State:
    heads = fields.count("num_attention_heads")
    dim = fields.count_or_none("head_dim") or fields.count("hidden_size", heads) // heads
    return State(((heads, dim, dim),))


def griffin(fields: Fields) -> State:
    width = fields.count_or_none("lru_width") or fields.count("hidden_size")
    return State(((width, fields.count("conv1d_width", 2) - 1),), ((width,),))


def rwkv(fields: Fields) -> State:
    vector = (fields.count("hidden_size"),)
    return State((vector,) * 2, (vector,) * 3)


def xlstm(fields: Fields) -> State:
    heads = fields.count("num_heads")

    def head_dim(key: str) -> int:
        factor = fields.get(key)
        if type(factor) not in (int, float) or not 0 < factor <= 1024:
            raise fields.error(key, f"{key} must be a number above 0 and at most 1,024")
        return max(1, int(-(-fields.count("hidden_size") * factor // 64)) * 64 // heads)

    key_dim, value_dim = head_dim("qk_dim_factor"), head_dim("v_dim_factor")
    return State(((heads, key_dim, value_dim), (heads, key_dim), (heads, 1)))


def zaya(fields: Fields) -> State:
    dim, kv_heads = fields.count("head_dim", 2), fields.count("num_key_value_heads")
    kernel = fields.count("cca_time0") + fields.count("cca_time1") - 2
    channels = (fields.count("num_attention_heads") + kv_heads) * dim
    return State(((channels, kernel), (kv_heads * dim // 2,)), replicated=True)


def inkling(fields: Fields) -> State:
    keys = fields.count("num_key_value_heads") * fields.count("head_dim")
    widths, kernel = (
        (keys, keys, *[fields.count("hidden_size")] * 2),
        fields.count("conv_kernel_size"),
    )
    return State((), tuple((width, kernel) for width in widths), replicated=True)
