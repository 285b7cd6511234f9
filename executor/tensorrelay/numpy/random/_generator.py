"""NumPy's Generator. With no size and plain numbers, a draw is a 0-d tensor."""

import itertools
import math
from typing import Any

import numpy as np

from tensorrelay._ir import layouts
from tensorrelay._ops import checks
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.sequences import Draws
from tensorrelay.numpy import linalg
from tensorrelay.numpy._base import arrays, asarray, into, is_count, is_number, is_text
from tensorrelay.numpy._creation import full, zeros
from tensorrelay.numpy._indexing import take_along_axis, where
from tensorrelay.numpy._joining import concatenate, stack
from tensorrelay.numpy._math import ceil, clip, exp, expm1, log, log1p, maximum, minimum, sign, sqrt, tan
from tensorrelay.numpy.random import _counts
from tensorrelay.numpy.random._source import Source
from tensorrelay_workers.protocol.errors import UsageError

_FEW_TO_SHUFFLE = 4096


class Generator:
    def __init__(self, seed: Any = None) -> None:
        self._seed(seed)

    def _seed(self, seed: Any) -> None:
        if isinstance(seed, Tensor):
            seed = np.asarray(seed).tolist()
        elif isinstance(seed, np.random.BitGenerator):
            seed = seed.random_raw(4).tolist()
        try:
            self._seeds = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        except (TypeError, ValueError) as error:
            raise UsageError(f"seed must be integers that are not negative, got {seed!r:.80}") from error
        self._draws = Draws(self._seeds.generate_state(4).tolist())

    def spawn(self, n_children: int) -> list["Generator"]:
        return [*map(Generator, self._seeds.spawn(n_children))]

    def _positive(self, op: str, size: Any, *, may_be_zero: bool = True, **given: Any) -> Any:
        """The source and the parameters, of which all but `loc` and `mean` are checked."""
        source = Source(self._draws, op, size, **given)
        for name in given.keys() - {"loc", "mean"}:
            source.require(name, is_open=not may_be_zero)
        return source, *source.values

    # Uniform

    def random(self, size: Any = None, dtype: Any = "float64", out: Any = None) -> Any:
        return into("random", out, Source(self._draws, "random", _size(size, out)).uniform(dtype))

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        source = Source(self._draws, "uniform", size, low=low, high=high)
        low, high = source.values
        return low + (high - low) * source.uniform()

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = "int64", endpoint: bool = False
    ) -> Any:
        if high is None:
            low, high = 0, low
        source, name = (
            Source(self._draws, "integers", size, low=low, high=high),
            checks.dtype("integers", dtype),
        )
        low, high = (int(each) if is_number(each) else each for each in source.values)
        if not (name.is_integer or name == "bool"):
            raise UsageError(f"integers: dtype must be an integer dtype, got {name}")
        if is_number(low) and is_number(high):
            least, most = (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
            if not least <= low < high + endpoint <= most + 1 and 0 not in source.shape:
                raise UsageError(
                    f"integers: low must be below high, both within {name}; got {low} and {high}"
                )
            count = max(high + endpoint - low, 1)
        else:
            count = (high - low + endpoint).astype("uint64")
        start = low % (1 << 64) if is_number(low) else low.astype("uint64")
        return (source.below(count) + start).astype(name)

    # Orders

    def _order(self, op: str, shape: Any, axis: int, like: Any = None) -> Any:
        return Source(self._draws, op, shape, like).bits().argsort(axis)

    def _distinct(self, count: int, wanted: int, like: Any) -> Any:
        """The first distinct ones of some independent picks, for at most an eighth of `count`.

        The chance that there are too few is under 1e-18.
        """
        picks = Source(self._draws, "choice", 2 * wanted + 32, like).below(count).astype("int64")
        ordered = picks[order := picks.argsort()]
        repeats = zeros(len(picks), bool, like=picks)
        repeats[order[1:]] = ordered[1:] == ordered[:-1]
        return picks[repeats.argsort()[:wanted]]

    def permutation(self, x: Any, axis: int = 0) -> Any:
        if is_count(x):
            return self._order("permutation", x, 0, x)
        x = asarray(x)
        return x.take(
            self._order("permutation", x.shape[checks.axis("permutation", axis, x.shape)], 0, x), axis
        )

    def shuffle(self, x: Any, axis: int = 0) -> None:
        if isinstance(x, list):
            x[:] = [x[at] for at in self.permutation(len(x)).tolist()]
        else:
            x[...] = self.permutation(x, axis)

    def permuted(self, x: Any, *, axis: int | None = None, out: Any = None) -> Any:
        x = asarray(x)
        if axis is None:
            return into("permuted", out, self.permutation(x.reshape(-1)).reshape(x.shape))
        return into("permuted", out, take_along_axis(x, self._order("permuted", x.shape, axis, x), axis))

    def choice(
        self,
        a: Any,
        size: Any = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> Any:
        if is_text(a):
            names = np.asarray(a)
            return names.take(np.asarray(self.choice(names.shape[axis], size, replace, p)), axis)
        x = None if is_count(a) else asarray(a, like=p)
        count = (
            checks.integer("choice", "a", a) if x is None else x.shape[checks.axis("choice", axis, x.shape)]
        )
        shape = () if size is None else layouts.extents("choice", size)
        if math.prod(shape) > (count if not replace or not count else math.inf):
            raise UsageError(
                f"choice: cannot take {math.prod(shape)} of {count}" + " without replacement" * (count > 0)
            )
        if p is not None:
            if np.shape(p) != (count,):
                raise UsageError(f"choice: p must have a chance for each of {count}, got shape {np.shape(p)}")
            if not isinstance(p, Tensor) and (np.min(p) < 0 or not abs(np.sum(p) - 1) < 1e-3):
                raise UsageError(f"choice: p must not be negative and must sum to 1, got {p!r:.80}")
            p = asarray(p, "float64", like=x)
        if not replace and p is None and count > max(_FEW_TO_SHUFFLE, 8 * math.prod(shape)):
            picks = self._distinct(count, math.prod(shape), x).reshape(shape)
        elif not replace:
            # The order in which clocks of those rates ring is that of drawing one after another.
            source = Source(self._draws, "choice", count, x, p=1 if p is None else p)
            picks = (source.exponential() / source.values[0]).argsort()[: math.prod(shape)].reshape(shape)
        elif p is None:
            picks = Source(self._draws, "choice", shape, x).below(max(count, 1)).astype("int64")
        else:
            totals = p.cumsum()
            picks = totals.searchsorted(self.uniform(0, totals[-1], shape), "right").clip(0, count - 1)
        return picks if x is None else x.take(picks, axis)

    # Continuous

    def standard_normal(self, size: Any = None, dtype: Any = "float64", out: Any = None) -> Any:
        return into(
            "standard_normal", out, Source(self._draws, "standard_normal", _size(size, out)).normal(dtype)
        )

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        source, loc, scale = self._positive("normal", size, loc=loc, scale=scale)
        return loc + scale * source.normal()

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        return exp(self.normal(mean, sigma, size))

    def standard_exponential(self, size: Any = None, dtype: Any = "float64", out: Any = None) -> Any:
        return into("standard_exponential", out, asarray(self.exponential(1.0, _size(size, out)), dtype))

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        source, scale = self._positive("exponential", size, scale=scale)
        return scale * source.exponential()

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        source, loc, scale = self._positive("laplace", size, loc=loc, scale=scale)
        return loc + scale * sign(source.uniform() - 0.5 + 2.0**-54) * source.exponential()

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        source, loc, scale = self._positive("logistic", size, loc=loc, scale=scale)
        return loc - scale * log(expm1(source.exponential()))

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        source, loc, scale = self._positive("gumbel", size, loc=loc, scale=scale)
        return loc - scale * log(source.exponential())

    def rayleigh(self, scale: Any = 1.0, size: Any = None) -> Any:
        source, scale = self._positive("rayleigh", size, scale=scale)
        return scale * sqrt(2 * source.exponential())

    def weibull(self, a: Any, size: Any = None) -> Any:
        source, a = self._positive("weibull", size, may_be_zero=False, a=a)
        return source.exponential() ** (1 / a)

    def pareto(self, a: Any, size: Any = None) -> Any:
        source, a = self._positive("pareto", size, may_be_zero=False, a=a)
        return expm1(source.exponential() / a)

    def power(self, a: Any, size: Any = None) -> Any:
        source, a = self._positive("power", size, may_be_zero=False, a=a)
        return source.inside() ** (1 / a)

    def standard_cauchy(self, size: Any = None) -> Any:
        return tan(math.pi * (Source(self._draws, "standard_cauchy", size).inside() - 0.5))

    def triangular(self, left: Any, mode: Any, right: Any, size: Any = None) -> Any:
        source = Source(self._draws, "triangular", size, left=left, mode=mode, right=right)
        (left, mode, right), u = source.values, source.uniform()
        if all(map(is_number, source.values)) and not (left <= mode <= right and left < right):
            raise UsageError(f"triangular: needs left <= mode <= right, got {left}, {mode} and {right}")
        rising, falling = (
            left + sqrt(u * (right - left) * (mode - left)),
            right - sqrt((1 - u) * (right - left) * (right - mode)),
        )
        return where(u * (right - left) < mode - left, rising, falling)

    def standard_gamma(self, shape: Any, size: Any = None, dtype: Any = "float64", out: Any = None) -> Any:
        return into("standard_gamma", out, asarray(self.gamma(shape, 1.0, _size(size, out)), dtype))

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        source, shape, scale = self._positive("gamma", size, shape=shape, scale=scale)
        return scale * source.gamma(shape)

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        source, a, b = self._positive("beta", size, may_be_zero=False, a=a, b=b)
        return 1 / (1 + exp(_log_gamma(source, b) - _log_gamma(source, a)))

    def chisquare(self, df: Any, size: Any = None) -> Any:
        source, df = self._positive("chisquare", size, may_be_zero=False, df=df)
        return 2 * source.gamma(df / 2)

    def f(self, dfnum: Any, dfden: Any, size: Any = None) -> Any:
        source, above, below = self._positive("f", size, may_be_zero=False, dfnum=dfnum, dfden=dfden)
        return source.gamma(above / 2) * below / (source.gamma(below / 2) * above)

    def standard_t(self, df: Any, size: Any = None) -> Any:
        source, df = self._positive("standard_t", size, may_be_zero=False, df=df)
        return source.normal() * sqrt(df / 2 / source.gamma(df / 2))

    # Counts

    def geometric(self, p: Any, size: Any = None) -> Any:
        source = Source(self._draws, "geometric", size, p=p)
        source.require("p", 0, 1, is_open=True)
        rate = -log1p(-asarray(source.values[0], "float64"))
        return clip(ceil(source.exponential() / rate), 1, 2.0**63 - 1024).astype("int64")

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        source, lam = self._positive("poisson", size, lam=lam)
        if not is_number(lam):
            return _counts.poisson(source, lam)
        return source.count(lam * 1.0, lam * 1.0, lambda k: lam / (k + 1))

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        source, n, p = self._positive("binomial", size, n=n, p=p)
        source.require("p", 0, 1)
        rarer = minimum(p, 1 - p)
        if is_number(n) and is_number(p):
            odds = rarer / (1 - rarer)
            count = source.count(
                n * rarer * 1.0, n * rarer * (1.0 - rarer), lambda k: maximum(n - k, 0) / (k + 1) * odds
            )
        else:
            count = _counts.binomial(source, n, rarer)
        return asarray(where(p > 0.5, n - count, count), "int64")

    def negative_binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        source, n, p = self._positive("negative_binomial", size, may_be_zero=False, n=n, p=p)
        source.require("p", 0, 1, is_open=True)
        if not (is_number(n) and is_number(p)):
            return _counts.poisson(source, source.gamma(n) * (1 - p) / p)
        mean = n * (1 - p) / p
        # Its tail falls off as a geometric one does, however small n is.
        return source.count(mean, maximum(n, 1) * (1 - p) / p**2, lambda k: (k + n) / (k + 1) * (1 - p), 40)

    # Vectors

    def dirichlet(self, alpha: Any, size: Any = None) -> Any:
        shape = (*_leading("dirichlet", size), len(alpha))
        source, alpha = self._positive("dirichlet", shape, may_be_zero=False, alpha=alpha)
        logs = _log_gamma(source, alpha)
        shares = exp(logs - logs.max(-1, keepdims=True))
        return shares / shares.sum(-1, keepdims=True)

    def multinomial(self, n: Any, pvals: Any, size: Any = None) -> Any:
        """A binomial shares the trials between two halves of the outcomes, and so on within each half."""
        given = asarray(pvals, "float64")
        if not (given.ndim and (count := given.shape[-1])):
            raise UsageError(f"multinomial: pvals needs an axis of outcomes, got shape {given.shape}")
        shape = _leading("multinomial", size) or np.broadcast_shapes(np.shape(n), given.shape[:-1])
        # As in NumPy, the last outcome has whatever chance the others leave.
        last = maximum(1 - given[..., :-1].sum(-1, keepdims=True), 0)
        spare = zeros((*given.shape[:-1], (1 << (count - 1).bit_length()) - count), like=given)
        levels = [concatenate([given[..., :-1], last, spare], -1)]
        while levels[-1].shape[-1] > 1:
            levels.append(levels[-1][..., ::2] + levels[-1][..., 1::2])
        counts = full(shape, n, "int64", like=given)[..., None]
        for whole, halves in itertools.pairwise(levels[::-1]):
            firsts = self.binomial(counts, where(whole > 0, halves[..., ::2] / whole, 0), counts.shape)
            counts = stack([firsts, counts - firsts], -1).reshape(*shape, halves.shape[-1])
        return counts[..., :count].copy()

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None, **_: Any) -> Any:
        mean, cov = arrays(mean, cov)
        if cov.shape != mean.shape * 2 or mean.ndim != 1:
            raise UsageError(
                f"multivariate_normal: needs a vector and its square, got {mean.shape} and {cov.shape}"
            )
        variances, directions = linalg.eigh(asarray(cov, "float64"))
        # Unlike the eigenvectors, whose signs differ from device to device, this root is unique.
        root = (directions * sqrt(maximum(variances, 0))) @ directions.T
        shape = (*_leading("multivariate_normal", size), len(mean))
        return mean + Source(self._draws, "multivariate_normal", shape, mean=mean).normal() @ root


def default_rng(seed: Any = None) -> Generator:
    return seed if isinstance(seed, Generator) else Generator(seed)


def _size(size: Any, out: Any) -> Any:
    return size if out is None or size is not None else out.shape


def _leading(op: str, size: Any) -> tuple[int, ...]:
    return () if size is None else layouts.extents(op, size)


def _log_gamma(source: Source, shape: Any) -> Any:
    """Of a small shape, the value itself would underflow."""
    return log(source.gamma(shape + 1)) - source.exponential() / shape
