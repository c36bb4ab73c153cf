"""What exists and where. Each public module here has a `FAMILY`, and perhaps a table. None makes a request."""

import importlib
import pkgutil

FAMILIES = tuple(
    importlib.import_module(f".{module.name}", __name__).FAMILY
    for module in pkgutil.iter_modules(__path__)
    if not module.ispkg and not module.name.startswith("_")
)
