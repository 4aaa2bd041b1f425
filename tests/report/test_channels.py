import numpy as np
import pytest

import lookalike
from lookalike.report.examples import strongest_channels


def test_the_strongest_channel_of_each_subspace_keeps_its_sign():
    weighted = np.random.default_rng(0).normal(size=(2, 6, 3, 5))
    channels, maps = strongest_channels(weighted)
    for image, subspace in np.ndindex(2, 3):
        own = weighted[image, :, subspace]
        best = max(range(5), key=lambda channel: abs(own[:, channel].sum()))
        assert channels[image, subspace] == best
        np.testing.assert_array_equal(maps[image, subspace], own[:, best] * (1 if own[:, best].sum() > 0 else -1))


@pytest.mark.parametrize("head", ["mask", "channel"])
def test_the_report_of_a_g_or_c_head_shows_them(
    head, table, quick, tmp_path, command, finished_run, undrawn_plots, monkeypatch
):
    for slow in ("attention_plot", "neighbours_plot", "tsne_map"):
        monkeypatch.setattr(f"lookalike.report.plots.{slow}", lambda *_: None)
    lookalike.train(table, tmp_path, method="a-grouping", head=head, **quick | {"steps": 2})
    assert command("evaluate", tmp_path).code == 0
    assert "strongest channel" in (tmp_path / "report.html").read_text()
    assert "strongest channel" not in (finished_run / "report.html").read_text()
