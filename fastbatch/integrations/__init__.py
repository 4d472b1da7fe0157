"""Other libraries. This registers them with the layers below, and imports none of them."""

from ..pipeline.hooks import hooks
from ..schema import graph_support
from ..sources import source
from . import accelerate_internals, huggingface, in_memory, vision
from .lightning import lightning_internals, resume


def _graphs() -> graph_support.GraphSupport:
    from .graphs import support  # noqa: PLC0415 (it imports PyG)

    return support


graph_support.register(_graphs)
source.register(*huggingface.SOURCES, in_memory.SOURCE, vision.SOURCE)
hooks.consumer, hooks.state = resume.consumer, resume.checkpointed
hooks.reads_ahead = lightning_internals.reads_ahead
hooks.would_shard = lightning_internals.would_shard
hooks.rebuilds = accelerate_internals.skips_batches
