import pytest


@pytest.fixture
def undrawn_masks(monkeypatch):
    monkeypatch.setattr("lookalike.report.masks.examples_plot", lambda examples, names: None)
    monkeypatch.setattr("lookalike.report.masks.publish", lambda plot, stem: "")


@pytest.fixture
def no_segmenter_graph(monkeypatch):
    """Tracing a U-Net takes longer than a short training."""
    monkeypatch.setattr("lookalike.segment.prediction.graph_in", lambda *arguments: None)
