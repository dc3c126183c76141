"""Point foveal at labelled data and get a trained, measured vision model."""

import lazy_loader

__version__ = "0.1.0"

# The public names are in __init__.pyi. Each is imported on first use, since torch takes seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
