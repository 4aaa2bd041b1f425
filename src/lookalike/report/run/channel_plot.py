"""The channel that responds most in each subspace of a G or C head, as in A-grouping's fig. 5."""

import numpy as np
import torch
from matplotlib.figure import Figure

from lookalike.evaluation.run_evaluation import Evaluation
from lookalike.models.heads.channel import ChannelHead
from lookalike.models.heads.mask import MaskHead
from lookalike.report.run.examples import MOST_SUBSPACES, draw_map, random_queries

_MOST_IMAGES = 5


@torch.no_grad()
def channel_plot(evaluation: Evaluation) -> Figure | None:
    """None for a head that weighs no channels."""
    encoder, trainable = evaluation.encoder, evaluation.encoder.network.eval().trainable
    if not isinstance(trainable.head, MaskHead | ChannelHead):
        return None
    images = [evaluation.images[row] for row in evaluation.rows[random_queries(evaluation)[:_MOST_IMAGES]]]
    features = trainable.features(encoder.frozen_features(images))
    channels, maps = strongest_channels(trainable.head.weighted(features)[:, :, :MOST_SUBSPACES].cpu().numpy())
    columns, views = 1 + channels.shape[1], encoder.views
    side = min(1.9, 9.5 / columns)
    figure = Figure(figsize=(side * columns, len(images) * (side * min(views.height / views.width, 1.3) + 0.4)))
    grid = figure.subplots(len(images), columns, squeeze=False)
    for line, image, own_channels, own_maps in zip(grid, images, channels, maps, strict=True):
        line[0].imshow(np.asarray(image))
        for number, (axes, channel, values) in enumerate(zip(line[1:], own_channels, own_maps, strict=True), 1):
            draw_map(axes, image, views, (values - values.min()).reshape(features.shape))
            axes.set_title(f"Subspace {number}\nchannel {channel}", fontsize=9)
        for axes in line:
            axes.set_axis_off()
    return figure


def strongest_channels(weighted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(B, N, K, C) to the channels (B, K) whose mean is largest in size, and their maps (B, K, N) with that sign."""
    responses = weighted.mean(axis=1, keepdims=True)
    channels = np.abs(responses).argmax(axis=3, keepdims=True)
    maps = np.take_along_axis(weighted * np.sign(responses), channels, axis=3)
    return channels[:, 0, :, 0], maps[..., 0].transpose(0, 2, 1)
