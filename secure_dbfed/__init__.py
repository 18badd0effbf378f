"""Train one classifier across sites, and show that it is fair and private.

The names in `__init__.pyi` are the public API. Everything else may change between releases.
"""

import lazy_loader

# Each is imported on first use: torch takes seconds to load, and `--help` needs none of it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
