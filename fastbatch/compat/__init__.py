"""What earlier releases have pickled or saved becomes today's objects."""

from ..formats.upgrades import converters
from . import loaders, paths, stores

paths.install()
converters.attributes, converters.packed = loaders.converted, stores.converted
