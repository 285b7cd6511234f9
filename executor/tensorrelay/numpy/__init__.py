"""NumPy's spelling and the array API standard, on every worker: `import tensorrelay.numpy as np`."""

import sys
from typing import NoReturn as _NoReturn

from numpy import __version__

from tensorrelay._api import dispatch
from tensorrelay.numpy import _missing, cuda, fft, lib, linalg, random, testing, typing
from tensorrelay.numpy._bits import *
from tensorrelay.numpy._calculus import *
from tensorrelay.numpy._creation import *
from tensorrelay.numpy._cupy import *
from tensorrelay.numpy._dtypes import *
from tensorrelay.numpy._dtypes import __array_namespace_info__
from tensorrelay.numpy._files import *
from tensorrelay.numpy._histograms import *
from tensorrelay.numpy._indexing import *
from tensorrelay.numpy._iteration import *
from tensorrelay.numpy._joining import *
from tensorrelay.numpy._masks import *
from tensorrelay.numpy._math import *
from tensorrelay.numpy._padding import *
from tensorrelay.numpy._polynomials import *
from tensorrelay.numpy._products import *
from tensorrelay.numpy._quantiles import *
from tensorrelay.numpy._reductions import *
from tensorrelay.numpy._scalar_types import *
from tensorrelay.numpy._scans import *
from tensorrelay.numpy._sets import *
from tensorrelay.numpy._shapes import *
from tensorrelay.numpy._sorting import *
from tensorrelay.numpy._statistics import *
from tensorrelay.numpy._windows import *

__array_api_version__ = "2025.12"

dispatch.namespace = sys.modules[__name__]


def __getattr__(name: str) -> _NoReturn:
    raise _missing.missing("", name)
