import numpy as np
import pandas as pd
import pytest

from facetrec.components.evaluate import bootstrap


def test_resampling_estimates_the_standard_error_of_a_mean():
    means = pd.DataFrame({"model/ndcg": np.random.default_rng(0).random(3000)})
    weights = pd.DataFrame({"model/ndcg": np.ones(3000)})
    samples = bootstrap.resample_means(means, weights)["model/ndcg"]
    assert samples.nunique() == bootstrap.RESAMPLE_COUNT
    assert samples.std() == pytest.approx(means["model/ndcg"].sem(), rel=0.1)
