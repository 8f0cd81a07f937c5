"""Maps the private modules that pickles of formats 2 and 3 name to their current paths."""

import importlib
import sys

# pickle imports a module's parent packages, so those are listed too.
_MOVED_MODULES = {
    "jmae._core": "jmae._base",
    "jmae._core.arguments": "jmae._base.arguments",  # Options
    "jmae._host": "jmae._state",
    "jmae._host.names": "jmae._state.layout",  # Axis and Layout
    "jmae._keywords": "jmae._api.keywords",  # Keywords
    "jmae._metric": "jmae._api.metric",  # Metric
}
sys.modules.update({old: importlib.import_module(new) for old, new in _MOVED_MODULES.items()})
