"""The state that each kind of recurrent layer keeps, in the shapes that transformers builds."""

from __future__ import annotations

import attrs

from kvflow.model.hf.fields import Fields


@attrs.frozen
class State:
    """A convolution state in the model's dtype, then a recurrent state in float32.

    Of the convolution's channels, `group_channels` belong to each of `groups` groups of heads.
    """

    conv_shape: tuple[int, int]
    recurrent_shape: tuple[int, ...]
    groups: int = 1
    group_channels: int = 0


def gated_delta(fields: Fields) -> State:
    key_heads, key_dim = fields.count("linear_num_key_heads"), fields.count("linear_key_head_dim")
    heads, dim = fields.count("linear_num_value_heads"), fields.count("linear_value_head_dim")
    conv = (2 * key_heads * key_dim + heads * dim, fields.count("linear_conv_kernel_dim"))
    return State(conv, (heads, key_dim, dim), key_heads, 2 * key_dim)


def _inner_size(fields: Fields) -> int:
    return fields.count("expand") * fields.count("hidden_size")


def mamba(fields: Fields) -> State:
    inner = _inner_size(fields)
    return State((inner, fields.count("conv_kernel")), (inner, fields.count("state_size")))


def mamba2(fields: Fields) -> State:
    heads, groups = fields.count("mamba_num_heads"), fields.count("n_groups")
    size = fields.count("state_size")
    if fields.get("mamba_head_dim") == "auto":
        dim = _inner_size(fields) // heads
    else:
        dim = fields.count("mamba_head_dim")
    conv = (heads * dim + 2 * groups * size, fields.count("conv_kernel"))
    return State(conv, (heads, dim, size), groups, 2 * size)
