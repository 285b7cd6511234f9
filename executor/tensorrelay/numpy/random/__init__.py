"""Random arrays, made on the workers. A seed gives the same stream on any devices, and not NumPy's."""

import typing

from numpy.random import MT19937, PCG64, PCG64DXSM, SFC64, Philox, SeedSequence

from tensorrelay._api import dispatch
from tensorrelay.numpy.random._generator import Generator, default_rng
from tensorrelay.numpy.random._legacy import RandomState

__all__ = [
    "MT19937", "PCG64", "PCG64DXSM", "SFC64", "Generator", "Philox", "RandomState", "SeedSequence", "beta",
    "binomial", "chisquare", "choice", "default_rng", "dirichlet", "exponential", "f", "gamma", "geometric",
    "get_state", "gumbel", "laplace", "logistic", "lognormal", "multinomial", "multivariate_normal",
    "negative_binomial", "normal", "pareto", "permutation", "poisson", "power", "rand", "randint", "randn",
    "random", "random_sample", "ranf", "rayleigh", "sample", "seed", "set_state", "shuffle",
    "standard_cauchy", "standard_exponential", "standard_gamma", "standard_normal", "standard_t",
    "triangular", "uniform", "weibull",
]  # fmt: skip

_own = RandomState()
seed, rand, randn, randint, uniform, normal = (
    _own.seed,
    _own.rand,
    _own.randn,
    _own.randint,
    _own.uniform,
    _own.normal,
)
random = random_sample = ranf = sample = _own.random
choice, permutation, shuffle = _own.choice, _own.permutation, _own.shuffle
standard_normal, standard_cauchy, standard_t = _own.standard_normal, _own.standard_cauchy, _own.standard_t
standard_exponential, standard_gamma = _own.standard_exponential, _own.standard_gamma
exponential, gamma, beta, chisquare, f = _own.exponential, _own.gamma, _own.beta, _own.chisquare, _own.f
lognormal, laplace, logistic, gumbel = _own.lognormal, _own.laplace, _own.logistic, _own.gumbel
pareto, power, rayleigh, weibull, triangular = (
    _own.pareto,
    _own.power,
    _own.rayleigh,
    _own.weibull,
    _own.triangular,
)
binomial, negative_binomial, poisson, geometric = (
    _own.binomial,
    _own.negative_binomial,
    _own.poisson,
    _own.geometric,
)
get_state, set_state = _own.get_state, _own.set_state
dirichlet, multinomial, multivariate_normal = _own.dirichlet, _own.multinomial, _own.multivariate_normal


def __getattr__(name: str) -> typing.NoReturn:
    raise AttributeError(f"tensorrelay.numpy.random has no {name}. {dispatch.INSTEAD}")
