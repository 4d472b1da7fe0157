"""Every use of a private part of torchvision. tests/test_internals.py says what each relies on."""

from __future__ import annotations

from typing import Any, TypeAlias

# A sub-policy of `AutoAugment`: each operation's name, its chance, and its magnitude's number.
Policy: TypeAlias = list[tuple[tuple[str, float, int | None], ...]]
# What a user may set on a policy to change its operations.
POLICY_PARTS = "_AUGMENTATION_SPACE", "_augmentation_space", "_apply_image_or_video_transform"


def policy_of(step: Any) -> Policy:
    return step.policies if hasattr(step, "policies") else step._policies


def operations_of(
    step: Any, bins: int, size: tuple[int, int]
) -> dict[str, tuple[list[float], bool]]:
    """Each operation's magnitudes, of which it may have none, and whether those get a sign."""
    if hasattr(step, "_AUGMENTATION_SPACE"):
        space = {k: (f(bins, *size), signed) for k, (f, signed) in step._AUGMENTATION_SPACE.items()}
    else:
        space = step._augmentation_space(bins, *[size] * (type(step).__name__[0] != "T"))
    return {
        name: ([] if each is None or not each.dim() else each.double().tolist(), signed)
        for name, (each, signed) in space.items()
    }
