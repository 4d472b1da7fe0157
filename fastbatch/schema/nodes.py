"""The nodes of a recipe's tree. Each field's annotation says what it refers to.

Code that checks, cuts or joins recipes goes by those roles, and so serves a new kind as it is.
"""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from torch import Tensor

T = TypeVar("T")
# What JSON cannot hold: classes, keys, and lists with an item for each sample.
Objects: TypeAlias = list[Any]
Json: TypeAlias = dict[str, Any]
# Takes the kernel's outputs and the plan, which may be None unless the table is `planned`.
Assemble: TypeAlias = Callable[[list[Tensor], Any], Any]


class Role(enum.Enum):
    """A field that is None refers to nothing, and one with no role stands for itself."""

    NODE = enum.auto()
    NODES = enum.auto()
    COLUMN = enum.auto()
    LEVEL = enum.auto()
    LEVELS = enum.auto()
    CONSTANT = enum.auto()  # a position in the recipe's `objects`
    VALUES = enum.auto()  # the same, of a list with the user's value for each sample
    NOTES = enum.auto()  # the same, with a value of ours for each sample
    PLAIN = enum.auto()


@dataclass(frozen=True)
class Node:
    """One value of a batch. Files and pickles name its class by `kind`."""

    kind: ClassVar[str | None] = None


@dataclass(frozen=True)
class ColumnNode(Node):
    """One of the kernel's outputs."""

    kind = "column"
    column: Annotated[int, Role.COLUMN]
    labels: tuple[str, ...] = ()  # of the columns of a matrix that was a frame
    form: str = ""  # what its samples were; see schema/forms.py


@dataclass(frozen=True)
class ObjectsNode(Node):
    """The samples' Python objects, as a list or a tuple. They are copied if they are `mutable`."""

    kind = "objects"
    values: Annotated[int, Role.VALUES]
    mutable: bool
    tuple: bool


@dataclass(frozen=True)
class ListNode(Node):
    """A list; or, with a `type`, that namedtuple or other sequence."""

    kind = "list"
    items: Annotated[tuple[Node, ...], Role.NODES]
    type: Annotated[int | None, Role.CONSTANT] = None
    form: str = ""  # what its samples were; see schema/forms.py


@dataclass(frozen=True)
class DictNode(Node):
    """A dict, or a mapping like `like`. `orders` has each sample's keys, if their order differs."""

    kind = "dict"
    keys: Annotated[int, Role.CONSTANT]
    items: Annotated[tuple[Node, ...], Role.NODES]
    like: Annotated[int | None, Role.CONSTANT]
    orders: Annotated[int | None, Role.NOTES]
    padded: bool = False  # whether it has keys of `pad_values`, which makes a dict a `TextBatch`

    def children(self, objects: Objects) -> dict[Any, Node]:
        return dict(zip(objects[self.keys], self.items, strict=True))


@dataclass(frozen=True)
class SequencesNode(Node):
    """The two tensors of a `Ragged`."""

    kind = "sequences"
    items: Annotated[tuple[ColumnNode, ...], Role.NODES]
    flat: bool
    left: bool = False  # the side of the padding


@dataclass(frozen=True)
class ChoicesNode(Node):
    """Several sequences a sample, `[B, choices, longest]`. The kernel has the choices last."""

    kind = "choices"
    value: Annotated[ColumnNode, Role.NODE]


@dataclass(frozen=True)
class CountsNode(Node):
    """The samples' rows on a level, as a list."""

    kind = "counts"
    level: Annotated[int, Role.LEVEL]


@dataclass(frozen=True)
class StartsNode(Node):
    """The running sum of the samples' rows on a level, as a tensor on the host."""

    kind = "starts"
    level: Annotated[int, Role.LEVEL]


@dataclass(frozen=True)
class ShiftsNode(Node):
    """The samples' starts on some levels, as a tensor `[B, *shape]` on the host."""

    kind = "shifts"
    levels: Annotated[tuple[int, ...], Role.LEVELS]
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class NoneNode(Node):
    kind = "none"


@dataclass(frozen=True)
class PartNode(Node):
    """One storage of a graph. If `counted`, its `num_nodes` is a list, which the batch adds up."""

    key: Annotated[int, Role.CONSTANT]  # the node or edge type, or None
    values: Annotated[DictNode, Role.NODE]
    counted: bool


@dataclass(frozen=True)
class GraphNode(Node):
    """A PyG `Batch` of graphs of one `type`. `slices` and `increments` take it apart again."""

    kind = "graph"
    type: Annotated[int, Role.CONSTANT]
    parts: Annotated[tuple[PartNode, ...], Role.NODES]
    orders: Annotated[int | None, Role.NOTES]  # each graph's parts, if their order differs
    slices: Annotated[DictNode, Role.NODE]
    increments: Annotated[DictNode, Role.NODE]

    def parts_by_key(self, objects: Objects) -> dict[Hashable, PartNode]:
        return {objects[part.key]: part for part in self.parts}


class _OnePart:
    """Graphs that have no node or edge types, and so are their own only part."""

    counted: ClassVar[bool] = False

    def parts_by_key(self: T, objects: Objects) -> dict[Hashable, T]:
        return {None: self}


@dataclass(frozen=True)
class GraphDictNode(_OnePart, Node):
    """A batch of `Graphs`: a dict that ends with `batch` and `ptr`. The others are keys of it."""

    kind = "graph dict"
    values: Annotated[DictNode, Role.NODE]
    nodes: str
    edges: tuple[str, ...]  # one with both ends of each edge, or one for each end, or none
    shifted: tuple[str, ...]
    targets: tuple[str, ...]  # whose rows each of those points to


@dataclass(frozen=True)
class DenseNode(_OnePart, Node):
    """Graphs that are padded to the longest, with a `mask`: a `Batch` of `type`, or else a dict."""

    kind = "dense"
    values: Annotated[DictNode, Role.NODE]
    type: Annotated[int | None, Role.CONSTANT]


@dataclass(frozen=True)
class StackedNode(Node):
    """The `Batch` of PyG's `DenseDataLoader`, whose fields are collated by torch's rules."""

    kind = "stacked"
    values: Annotated[Node, Role.NODE]


AnyGraph: TypeAlias = GraphNode | GraphDictNode | DenseNode
AnyPart: TypeAlias = PartNode | GraphDictNode | DenseNode


@dataclass(frozen=True)
class IndexNode(Node):
    """An `EdgeIndex` or an `Index` around a column. See graphs/special.py."""

    kind = "index"
    value: Annotated[Node, Role.NODE]
    facts: Annotated[int, Role.NOTES]  # each sample's sizes and order
    levels: Annotated[tuple[int | None, ...], Role.LEVELS]  # that shift its rows
    # What a batch needs of those, as counts: the samples' lengths, flags, and sizes for each row.
    summary: Annotated[tuple[int, ...], Role.LEVELS] = ()


@dataclass(frozen=True)
class BlockDiagonalNode(Node):
    """A sparse matrix around the columns of its indices and values. See graphs/sparse.py."""

    kind = "block diagonal"
    values: Annotated[DictNode, Role.NODE]
    layout: str
    levels: Annotated[tuple[int, ...], Role.LEVELS]  # its rows, its columns, uncoalesced samples


@dataclass(frozen=True)
class SparseNode(Node):
    """The samples' sparse tensors, which PyG joins along `dim` on the host."""

    kind = "sparse"
    values: Annotated[ObjectsNode, Role.NODE]
    dim: int | tuple[int, ...]


@dataclass(frozen=True)
class SparseStartsNode(Node):
    """The running sums of some levels, as a tensor `[B + 1, levels]` on the host."""

    kind = "sparse starts"
    levels: Annotated[tuple[int, ...], Role.LEVELS]


@dataclass(frozen=True)
class OriginalsNode(Node):
    """Images that differ in size. It is always below a `TransformNode`."""

    kind = "originals"
    pixels: Annotated[ColumnNode, Role.NODE]  # uint8, with each image's channels first
    sizes: Annotated[ColumnNode, Role.NODE]  # its height and its width
    channels: tuple[int, ...]  # none for a mask or an array of two dimensions
    form: str


@dataclass(frozen=True)
class TransformNode(Node):
    """A value whose samples each go through the user's transforms. No file has one."""

    kind = "transform"
    value: Annotated[Node, Role.NODE]
    steps: Annotated[int, Role.CONSTANT]
    name: str
    form: str  # see transforms/forms.py
    summary: str  # of the steps
    channels_last: bool = False
    # For graphs that are collated in Python.
    follow_batch: tuple[str, ...] = ()
    exclude_keys: tuple[str, ...] = ()
    notes: Annotated[int | None, Role.NOTES] = None  # each PIL image's metadata


@dataclass(frozen=True)
class StoreNode(Node):
    """The batch of one of the recipe's `stores`, which makes it by itself. No file has one."""

    kind = "store"
    store: int


# Padding and transforms make these, and no stored recipe has one.
@dataclass(frozen=True)
class RowsNode(Node):
    """A column on the host whose rows the steps in Python read themselves. No file has one."""

    data: Annotated[int, Role.CONSTANT]
    form: str


@dataclass(frozen=True)
class CallNode(Node):
    function: Assemble


def _roles(cls: type[Node]) -> dict[str, Role]:
    fields = dataclasses.fields(cls)
    return {field.name: getattr(field.type, "__metadata__", [Role.PLAIN])[0] for field in fields}


_ROLES = {cls: _roles(cls) for cls in Node.__subclasses__()}
# The fields that hold nodes, the last first, and whether each holds several.
_CHILDREN = {
    cls: [(k, r is Role.NODES) for k, r in reversed(roles.items()) if r in (Role.NODE, Role.NODES)]
    for cls, roles in _ROLES.items()
}
# Fields that files and pickles leave out where they have these, their defaults.
_UNSAID = ("left", False), ("summary", ()), ("labels", ()), ("padded", False), ("form", "")
_KINDS = {cls.kind: cls for cls in _ROLES if cls not in (RowsNode, CallNode)}


def fields_of(node: Node) -> list[tuple[str, Role, Any]]:
    """Each field's name, role and value."""
    return [(name, role, getattr(node, name)) for name, role in _ROLES[type(node)].items()]


def unknown(node: Node) -> TypeError:
    """What ends a match on nodes, so that a new kind cannot be passed over."""
    return TypeError(f"A {type(node).__name__} has no meaning at this place in a recipe.")


def walk(node: Node) -> Iterator[Node]:
    """Yield `node` and all below it."""
    left = [node]
    while left:
        yield (node := left.pop())
        for name, several in _CHILDREN[type(node)]:
            left += reversed(getattr(node, name)) if several else (getattr(node, name),)


def mapped(node: Node, change: Callable[[Node], Node]) -> Node:
    """Return the tree with each node changed, after those below it."""
    below: dict[str, Any] = {
        name: mapped(value, change)
        if role is Role.NODE
        else tuple([mapped(each, change) for each in value])
        for name, role, value in fields_of(node)
        if role in (Role.NODE, Role.NODES)
    }
    return change(dataclasses.replace(node, **below))


def referred(tree: Node, *roles: Role) -> list[Any]:
    """What the tree's fields of these roles refer to, in the order of a walk."""
    fields = (field for node in walk(tree) for field in fields_of(node))
    return [value for _, role, value in fields if role in roles and value is not None]


def graphs_in(tree: Node) -> list[AnyGraph]:
    """A graph's place in this list is its number."""
    return [node for node in walk(tree) if isinstance(node, AnyGraph)]


def column_of(node: Node | None) -> int | None:
    """The output that a node stands for, also inside an `EdgeIndex`, if it is one."""
    node = node.value if isinstance(node, IndexNode) else node
    return node.column if isinstance(node, ColumnNode) else None


def to_json(node: Node) -> Json:
    """The tree as files and pickles have it."""
    found: Json = {} if node.kind is None else {"kind": node.kind}
    for name, role, value in fields_of(node):
        if (name, value) in _UNSAID:
            continue
        if role is Role.NODE:
            value = to_json(value)
        elif isinstance(value, tuple):
            value = list(map(to_json, value) if role is Role.NODES else value)
        found[name] = value
    return found


def from_json(entry: Json) -> Node:
    if (cls := _KINDS.get(entry.get("kind"))) is None:
        raise ValueError(f"its recipe has a node of the unknown kind {entry['kind']!r}")
    roles, fields = _ROLES[cls], {}
    for name in roles.keys() & entry.keys():
        value = entry[name]
        if roles[name] is Role.NODE:
            value = from_json(value)
        elif isinstance(value, list):
            value = tuple([*map(from_json, value)] if roles[name] is Role.NODES else value)
        fields[name] = value
    return cls(**fields)
