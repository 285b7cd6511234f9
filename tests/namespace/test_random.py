"""Each distribution against SciPy's, and one stream for any number of workers."""

import numpy
import pytest
from scipy import stats

import tensorrelay as tr
import tensorrelay.numpy as np
from tests.namespace.table import block

N = 4000
CONTINUOUS = {
    "random()": stats.uniform(),
    "uniform(-1, 3)": stats.uniform(-1, 4),
    "standard_normal()": stats.norm(),
    "normal(2, 3)": stats.norm(2, 3),
    "lognormal(0, 0.5)": stats.lognorm(0.5),
    "standard_exponential()": stats.expon(),
    "exponential(2)": stats.expon(0, 2),
    "laplace(1, 2)": stats.laplace(1, 2),
    "logistic(1, 2)": stats.logistic(1, 2),
    "gumbel(1, 2)": stats.gumbel_r(1, 2),
    "rayleigh(2)": stats.rayleigh(0, 2),
    "weibull(1.5)": stats.weibull_min(1.5),
    "pareto(3)": stats.lomax(3),
    "power(3)": stats.powerlaw(3),
    "standard_cauchy()": stats.cauchy(),
    "triangular(0, 1, 4)": stats.triang(0.25, 0, 4),
    "standard_gamma(0.3)": stats.gamma(0.3),
    "gamma(np.full(N, 2.5), 2)": stats.gamma(2.5, 0, 2),
    "beta(0.2, 2)": stats.beta(0.2, 2),
    "chisquare(3)": stats.chi2(3),
    "f(3, 9)": stats.f(3, 9),
    "standard_t(4)": stats.t(4),
    "integers(3 << 62, dtype='uint64')": stats.uniform(0, 3.0 * 2**62),
}
DISCRETE = {
    "integers(-2, 5)": stats.randint(-2, 5),
    "integers(np.full(N, -2), 5, endpoint=True, dtype='int8')": stats.randint(-2, 6),
    "choice(4, p=[0.125, 0.375, 0.375, 0.125])": stats.binom(3, 0.5),
    "geometric(0.3)": stats.geom(0.3),
    "poisson(0.5)": stats.poisson(0.5),
    "poisson(1e4)": stats.poisson(1e4),
    "poisson(np.full(N, 2.0))": stats.poisson(2),
    "poisson(np.full(N, 1e9))": stats.poisson(1e9),
    "binomial(np.full(N, 10**15), 2e-14)": stats.binom(10**15, 2e-14),
    "negative_binomial(np.full(N, 3), 0.2)": stats.nbinom(3, 0.2),
    "binomial(50, 0.9)": stats.binom(50, 0.9),
    "negative_binomial(0.5, 0.2)": stats.nbinom(0.5, 0.2),
}


@pytest.fixture
def split():
    with block(3):
        yield


def drawn(call):
    arguments = call.partition("(")[2][:-1]
    text = f"rng.{call.partition('(')[0]}({arguments}{', ' * bool(arguments)}size=N)"
    ours, theirs = (eval(text, {"rng": xp.random.default_rng(1), "np": xp, "N": N}) for xp in (np, numpy))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return numpy.asarray(ours)


@pytest.mark.parametrize("call", CONTINUOUS)
def test_a_continuous_distribution_has_its_cumulative_function(call, split):
    assert stats.kstest(drawn(call).astype(float), CONTINUOUS[call].cdf).pvalue > 1e-3


@pytest.mark.parametrize("call", DISCRETE)
def test_a_discrete_distribution_has_its_cumulative_function(call, split):
    values, counts = numpy.unique(drawn(call), return_counts=True)
    assert DISCRETE[call].pmf(values).min() > 0
    assert abs(counts.cumsum() / N - DISCRETE[call].cdf(values)).max() < 2 / N**0.5


def test_orders_hold_every_element_once(split):
    rng, x = np.random.default_rng(0), np.arange(60).reshape(20, 3)
    rows, picked, mixed = rng.permutation(x), rng.choice(x, 20, replace=False), rng.permuted(x, axis=0)
    rng.shuffle(x)
    for each in map(numpy.asarray, (rows, picked, mixed, x)):
        assert numpy.sort(each, 0).ravel().tolist() == [*range(60)] != each.ravel().tolist()
    assert sorted(rng.choice(5, 2, False, [0.5, 0, 0, 0.5, 0]).tolist()) == [0, 3]


def test_a_few_distinct_picks_take_no_shuffle_of_all(split):
    rng = np.random.default_rng(0)
    assert len({*rng.choice(10**15, 5, replace=False).tolist()}) == 5
    picks = rng.choice(8001, 1000, replace=False).get()
    assert len({*picks}) == 1000
    assert stats.kstest(picks[:200] / 8001, "uniform").pvalue > 1e-3


def test_vectors_have_their_means_and_covariances(split):
    rng, covariance = np.random.default_rng(0), [[2, 1], [1, 3]]
    points = rng.multivariate_normal([1, 2], covariance, N)
    assert np.allclose(points.mean(0), [1, 2], atol=0.1)
    assert np.allclose(np.cov(points.T), covariance, atol=0.25)
    assert np.allclose(rng.dirichlet([1, 3], N).mean(0), [0.25, 0.75], atol=0.02)
    counts = rng.multinomial(4, [0.2, 0.3, 0.5], N)
    assert np.allclose(counts.mean(0), [0.8, 1.2, 2], atol=0.06)
    assert (counts.sum(1) == 4).all()


@pytest.mark.parametrize(
    "call",
    [
        "normal(0, -1)",
        "integers(3, 3)",
        "integers(300, dtype='int8')",
        "choice(3, 4, False)",
        "binomial(3, 2)",
        "normal([1, 2], 1, 3)",
    ],
)
def test_what_numpy_refuses_is_refused(call, split):
    for xp, error in (numpy, ValueError), (np, tr.UsageError):
        with pytest.raises(error):
            eval(f"xp.random.default_rng().{call}", {"xp": xp})


def stream():
    np.random.seed(7)
    rng = np.random.default_rng(7)
    draws = np.random.rand(5, 3), np.random.randint(9, size=7), rng.standard_normal(9), rng.permutation(9)
    return [each.tolist() for each in draws]


def test_a_seed_gives_one_stream_on_any_workers(ex):
    with block(ex):
        theirs = stream()
    with block(1):
        assert stream() == theirs


def test_a_0d_array_serves_as_a_seed_and_a_count_and_a_lone_draw_is_a_scalar():
    with block(1):
        three = np.ones(3, int).sum()
        ours, plain = np.random.default_rng(three), np.random.default_rng(3)
        assert ours.permutation(three).tolist() == plain.permutation(3).tolist()
        assert ours.choice(three, 5).tolist() == plain.choice(3, 5).tolist()
        first = later = ours.random()
        later += 1
        assert float(first) == float(plain.random())


def test_a_state_and_a_bit_generator_repeat_their_streams(split):
    state, first = np.random.get_state(), np.random.rand(3)
    np.random.set_state(state)
    assert np.array_equal(np.random.rand(3), first)
    same, again, other = (np.random.Generator(np.random.PCG64(seed)).random(3) for seed in (1, 1, 2))
    assert np.array_equal(same, again)
    assert not np.array_equal(same, other)
