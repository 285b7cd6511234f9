"""Other libraries run on split tensors through the array API, and give tensors back."""

import os
import subprocess
import sys

import numpy
import pytest

import tensorrelay as tr
import tensorrelay.numpy as np
from tests.namespace.table import block
from tests.support.sandbox import ROOT

HOST = numpy.random.default_rng(0).standard_normal((60, 4)) * [1, 2, 3, 4]
TARGETS = HOST @ [1, -1, 0.5, 2]
CLASSES = (TARGETS > 0) + (HOST[:, 0] > 0) * 1


def assert_alike(function):
    ours = function(np.asarray)
    assert isinstance(ours, tr.ShardedTensor | tr.DenseTensor)
    numpy.testing.assert_allclose(numpy.asarray(ours), function(numpy.asarray), 1e-9, 1e-9)


def with_dispatch():
    import sklearn
    from scipy import special, stats
    from sklearn import decomposition, discriminant_analysis, linear_model, preprocessing

    sklearn.set_config(array_api_dispatch=True)
    scalers = preprocessing.StandardScaler, preprocessing.MinMaxScaler, preprocessing.MaxAbsScaler
    with block(3):
        assert_alike(
            lambda put: linear_model.Ridge(solver="svd").fit(put(HOST), put(TARGETS)).predict(put(HOST))
        )
        for solver in "full", "covariance_eigh":
            assert_alike(
                lambda put, solver=solver: decomposition.PCA(2, svd_solver=solver).fit_transform(put(HOST))
            )
        analysis = discriminant_analysis.LinearDiscriminantAnalysis()
        assert_alike(lambda put: analysis.fit(put(HOST), put(CLASSES)).predict_proba(put(HOST)))
        for scaler in (*scalers, preprocessing.Normalizer):
            assert_alike(lambda put, scaler=scaler: scaler().fit_transform(put(HOST)))
        assert_alike(lambda put: special.logsumexp(put(HOST), axis=0))
        assert_alike(lambda put: stats.zscore(put(HOST), axis=0))


@pytest.mark.slow
def test_scikit_learn_and_scipy():
    """SciPy reads its switch as it is imported, so they need a process of their own."""
    code = f"from {__name__} import with_dispatch; with_dispatch()"
    subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True
    )


def test_xarray_and_einops():
    import xarray
    from einops import array_api

    with block(3):
        assert_alike(lambda put: xarray.DataArray(put(HOST), dims=("row", "column")).mean("row").data)
        assert_alike(lambda put: xarray.DataArray(put(HOST), dims=("row", "column")).transpose().data)
        assert_alike(lambda put: array_api.rearrange(put(HOST), "(a b) c -> c b a", a=5))
        assert_alike(lambda put: array_api.reduce(put(HOST), "(a b) c -> a c", "max", a=5))
        assert_alike(lambda put: array_api.repeat(put(HOST), "a b -> a (b c)", c=2))


def test_matplotlib_and_pillow_take_tensors():
    from matplotlib.figure import Figure
    from PIL import Image

    with block(3):
        x = np.asarray(abs(HOST[:6]))
        bars = Figure().add_subplot().bar(np.arange(4), x[0])
        assert [float(bar.get_height()) for bar in bars] == abs(HOST[0]).tolist()
        assert (numpy.asarray(Image.fromarray(np.uint8(x.T * 9))) == numpy.uint8(abs(HOST[:6]).T * 9)).all()
