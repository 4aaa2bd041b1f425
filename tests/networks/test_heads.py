import pytest
import torch

from lookalike.networks.heads import HEADS, FeatureMap


def build(name, sizes=(4, 4, 4), **options):
    torch.manual_seed(0)
    return HEADS[name](24, list(sizes), HEADS.options({"name": name, **options})).eval()


@pytest.fixture
def features():
    return FeatureMap(torch.randn(2, 6, 24, generator=torch.Generator().manual_seed(1)), (2, 3))


def test_the_gate_averages_gated_features_over_all_positions(features):
    head = build("gate")
    pooled = head(features)
    for n in range(2):
        gated = sum(pooled.attention[n, 0, p // 3, p % 3] * features.positions[n, p] for p in range(6)) / 6
        torch.testing.assert_close(pooled.raw[n], head.projection(gated))
    assert [layer.weight.shape for layer in head.gate[::2]] == [(128, 24, 3, 3), (32, 128, 3, 3), (1, 32, 3, 3)]


def test_queries_attend_through_shared_keys_and_values(features):
    head = build("query")
    expected = []
    for query in head.queries:
        attention = torch.stack([query @ head.keys(x) for x in features.positions[0]]).softmax(dim=0)
        expected.append(sum(a * head.values(x) for a, x in zip(attention, features.positions[0], strict=True)))
    torch.testing.assert_close(head(features).raw[0], torch.cat(expected))


def test_a_grouping_is_invariant_to_a_permutation_of_the_positions(features):
    head, order = build("query"), torch.tensor([4, 2, 0, 5, 1, 3])
    before, after = head(features), head(FeatureMap(features.positions[:, order], (2, 3)))
    torch.testing.assert_close(after.raw, before.raw)
    torch.testing.assert_close(after.attention.flatten(2), before.attention.flatten(2)[:, :, order])
    assert not torch.allclose(after.attention, before.attention)


def test_the_g_head_masks_each_position_linearly(features):
    head = build("mask")
    masks = [head.masks(head.reduce(x)).view(3, 24) for x in features.positions[0]]
    groups = [sum(m[k] * x for m, x in zip(masks, features.positions[0], strict=True)) / 6 for k in range(3)]
    torch.testing.assert_close(head(features).raw[0], torch.cat([head.projection(group) for group in groups]))


def test_the_c_head_weighs_the_pooled_channels(features):
    head, mean = build("channel"), features.positions[0].mean(dim=0)
    weights = [(excite[2].weight @ (excite[0].weight @ mean).relu()).sigmoid() for excite in head.excitations]
    torch.testing.assert_close(head(features).raw[0], torch.cat([head.projection(w * mean) for w in weights]))


@pytest.mark.parametrize("name", ["average", "query", "mask", "channel"])
def test_dropped_positions_count_as_if_they_were_not_there(name, features):
    kept = torch.tensor([True, False, True, False, False, True]).repeat(2, 1)
    dropped = FeatureMap(2 * features.positions * kept[:, :, None], (2, 3), kept)
    absent = FeatureMap(features.positions[:, kept[0]], (1, 3))
    torch.testing.assert_close(build(name)(dropped).raw, build(name)(absent).raw)
