"""Packs PyG's graphs, and builds its `Batch` objects."""

from ..schema.graph_support import GraphSupport
from . import support

SUPPORT: GraphSupport = support
