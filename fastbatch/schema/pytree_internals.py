"""The one use of torch's private pytrees. tests/test_internals.py says what it relies on."""

from __future__ import annotations

from typing import Any

from torch.utils import _pytree


def register_as_dict(cls: type[dict[Any, Any]]) -> None:
    """Have `torch.export`, `vmap` and their likes open this subclass as they open a dict."""
    like = _pytree.SUPPORTED_NODES[dict]
    _pytree._private_register_pytree_node(
        cls,
        like.flatten_fn,
        lambda values, keys: cls(like.unflatten_fn(values, keys)),
        serialized_type_name=f"{cls.__module__}.{cls.__name__}",
        flatten_with_keys_fn=like.flatten_with_keys_fn,
    )
