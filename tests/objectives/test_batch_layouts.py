import pytest
import torch

from lookalike.data.sampling import BatchSettings
from lookalike.errors import LookalikeError
from lookalike.objectives.base import Relations
from lookalike.objectives.mined_loss import MinedLoss


def smooth_ap():
    return MinedLoss({"name": "SmoothAP", "temperature": 0.1}, None, 4, 8)


def test_smooth_ap_agrees_with_plain_loops_on_a_square_batch():
    x = torch.nn.functional.normalize(torch.randn(9, 8, generator=torch.Generator().manual_seed(0)))
    labels, likeness = torch.tensor([2, 2, 2, 0, 0, 0, 3, 3, 3]), x @ x.T

    def rank(query, match, among):
        return 1 + sum(
            ((likeness[query, one] - likeness[query, match]) / 0.1).sigmoid() for one in among if one != match
        )

    mates = [[row for row in range(9) if labels[row] == label] for label in labels]
    precisions = [rank(row, one, mates[row]) / rank(row, one, range(9)) for row in range(9) for one in mates[row]]
    torch.testing.assert_close(smooth_ap()(x, Relations.of(labels)), 1 - torch.stack(precisions).mean())


@pytest.mark.parametrize("labels", [[0, 0, 1, 1, 2, 2], [0, 0, 0, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0, 1, 1]])
def test_smooth_ap_refuses_any_other(labels):
    with pytest.raises(LookalikeError, match="as many classes as images of each"):
        smooth_ap()(torch.randn(len(labels), 8), Relations.of(torch.tensor(labels)))


def test_smooth_ap_is_refused_before_training(table, quick_flags, tmp_path, command):
    arguments = ["train", table, "-o", tmp_path / "run", *quick_flags, "--method", "single", "--loss", "SmoothAP"]
    command(*arguments).refused("64 images of at most 4 classes", "batch.per_class = 4")
    assert not (tmp_path / "run").exists()
    advised = ["--set", "batch.classes=4", "--set", "batch.per_class=4", "--set", "batch.class_power=0"]
    assert command(*arguments, *advised).code == 0
    with pytest.raises(LookalikeError, match="at most 2 classes"):
        smooth_ap().check_batches(BatchSettings(classes=4, per_class=4), 2)


@pytest.mark.parametrize(("loss", "miner"), [("Instance", None), ("margin", "EmbeddingsAlreadyPackagedAsTriplets")])
def test_what_reads_roles_from_the_order_of_a_batch_is_refused(loss, miner):
    with pytest.raises(LookalikeError, match="not laid out like that"):
        MinedLoss({"name": loss}, miner and {"name": miner}, 4, 8)
