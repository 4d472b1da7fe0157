"""Which transforms may run once, at pack time, in place of once an epoch.

Trying one twice proves nothing: two calls of `RandomFlip` agree half the time. So they are listed
by class. A listed one draws no random numbers, keeps no state, and edits no tensor in place.
"""

from __future__ import annotations

from typing import Any

from torch.utils.data import Subset

_DETERMINISTIC = {
    "torch_geometric.transforms.": """
        AddRandomWalkPE AddRemainingSelfLoops AddSelfLoops Cartesian Center Constant Delaunay
        Distance FaceToEdge GCNNorm GenerateMeshNormals IndexToMask KNNGraph
        LargestConnectedComponents LineGraph LinearTransformation LocalCartesian LocalDegreeProfile
        MaskToIndex NormalizeFeatures NormalizeScale OneHotDegree PointPairFeatures Polar
        RadiusGraph RemoveDuplicatedEdges RemoveIsolatedNodes RemoveSelfLoops SIGN Spherical
        TargetIndegree ToDense ToSparseTensor ToUndirected TwoHop VirtualNode Compose
    """,
    "torchvision.transforms.": """
        CenterCrop ConvertImageDtype Grayscale Normalize PILToTensor Resize ToDtype ToImage
        ToTensor Compose
    """,
}
EACH_IMAGE = (
    "lambda x: torch.stack([t(s) for s in x]) for a tensor of images, or lambda b: "
    "(torch.stack([t(s) for s in b[0]]), b[1]) with labels"
)
EACH_GRAPH = "lambda b: Batch.from_data_list([t(g) for g in b.to_data_list()])"
ADVICE = (
    "Otherwise keep the stock DataLoader, or take the random part t out of the dataset and apply "
    f"it to each sample of a batch, by Loader(batch_transform=...): {EACH_IMAGE}; for graphs, "
    f"{EACH_GRAPH}."
)
_ATTRIBUTES = "transform", "target_transform", "transforms"


def unknown(transform: Any) -> Any | None:
    """Return the first part of `transform` that is not known to be deterministic, if any."""
    cls = type(transform)  # exactly: a subclass has another module
    if (cls.__module__, cls.__name__) == ("torchvision.datasets.vision", "StandardTransform"):
        return unknown_of(transform)
    listed = any(
        cls.__module__.startswith(package) and cls.__name__ in names.split()
        for package, names in _DETERMINISTIC.items()
    )
    if not listed or "forward" in vars(transform) or getattr(transform, "inplace", False):
        return transform
    parts = transform.transforms if cls.__name__ == "Compose" else ()
    return next((odd for odd in map(unknown, parts) if odd is not None), None)


def unknown_of(dataset: object) -> object | None:
    """Return the first of the dataset's transforms that is not known to be deterministic."""
    while isinstance(dataset, Subset):  # one that goes by keys
        dataset = dataset.dataset
    for name in _ATTRIBUTES:
        # Not getattr: InMemoryDataset would answer with a field of that name.
        transform = getattr(dataset, "__dict__", {}).get(name)
        if callable(transform) and (odd := unknown(transform)) is not None:
            return odd
    return None


def describe(transform: object) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def require_deterministic(name: str, dataset: object) -> None:
    if (odd := unknown_of(dataset)) is not None:
        raise ValueError(
            f"{name} has the transform {describe(odd)}, which may give another result each time, "
            f"but packing would run it only once. Pass freeze=True if you mean that. {ADVICE}"
        )
