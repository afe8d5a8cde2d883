"""ONNX export. skl2onnx looks up scikit-learn's classes by name, so `swap` is not loaded."""

import onnxruntime
import pytest
from skl2onnx import to_onnx

from gmm_xp import BayesianGaussianMixture, GaussianMixture

from ..support import COVARIANCE_TYPES, assert_close, make_blobs

X, _ = make_blobs()


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("estimator", [GaussianMixture, BayesianGaussianMixture])
def test_to_sklearn_exports_to_onnx(estimator, covariance_type):
    rows = X.astype("float32")
    gmm = estimator(3, covariance_type=covariance_type, random_state=0).fit(rows)
    exported = to_onnx(gmm.to_sklearn(), rows[:1], options={"score_samples": True})
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    labels, probabilities, log_densities = session.run(None, {"X": rows})
    assert (labels[:, 0] == gmm.predict(rows)).all()
    assert_close(probabilities, gmm.predict_proba(rows), 1e-4)
    assert_close(log_densities[:, 0], gmm.score_samples(rows), 1e-4)
