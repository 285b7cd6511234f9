"""CUDA without a GPU: a double of CuPy whose streams defer their work, and whose kernels run under a shim."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Importer:
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self) if name == "cupy" else None

    def create_module(self, spec):
        from tests.support.cuda.double import make_cupy
        from tests.support.cuda.gpu import Gpu

        return make_cupy(Gpu())

    def exec_module(self, module):
        sys.modules["cupy.cuda"] = module.cuda
        sys.modules.update(module._companions)


def install() -> None:
    """Makes a later `import cupy` in this process give the double. Nothing is built until then."""
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Importer())


@contextmanager
def importing(cupy: ModuleType | None) -> Iterator[None]:
    """Within it `import cupy` gives this module, or fails for None. The real one may be loaded already."""
    modules = {"cupy": cupy, **getattr(cupy, "_companions", {})}
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)
