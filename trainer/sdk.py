"""All that a method or a plug-in imports from rlk.

docs/internals/write-a-method.md shows how the names fit together.
`sdk.pyi` lists them. Each is imported when it is first asked for, so that a job class loads no torch, and
`rlk check` and `rlk submit` stay quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("trainer", __file__)
