"""The autoencoder's layers against finite differences."""

import numpy as np
import pytest

from svdstack.kernels.threads import Threads
from svdstack.models import autoencoder
from svdstack.models.registry import create


def test_the_autoencoder_follows_its_gradient(tiny, monkeypatch):
    monkeypatch.setattr(autoencoder._Weights, "step", lambda self, *_: None)
    trainer = create("autoencoder").set_params(n_factors=16).trainer(tiny, np.random.default_rng(0))
    rng, layers = np.random.default_rng(1), (trainer.x, trainer.y, trainer.b, trainer.v)
    for layer in layers:
        layer.values[:] = rng.normal(0, 0.3, layer.values.shape)

    def half_loss():
        trainer.rng = np.random.default_rng(2)  # the same ratings hidden each time
        return trainer._step(np.arange(tiny.n_users), Threads(2)) / 2

    half_loss()
    for layer, descents in [(layer, layer.descents.copy()) for layer in layers]:
        assert descents.any()  # or else both sides below would be zero
        nudge = (0.003 * np.sign(descents)).astype(np.float32)
        layer.values += nudge
        higher = half_loss()
        layer.values -= 2 * nudge
        assert (half_loss() - higher) / 2 == pytest.approx((descents * nudge).sum(), rel=0.01)
        layer.values += nudge
