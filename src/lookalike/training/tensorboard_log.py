"""The history of a training as TensorBoard's event files."""

from importlib.util import find_spec
from pathlib import Path

from lookalike.errors import LookalikeError
from lookalike.storage.manifest import Round


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise LookalikeError("--tensorboard needs TensorBoard. Install it with: pip install tensorboard")


class TensorBoardLog:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resumed training writes all its rounds again, and this hides what the killed one left.
        self._writer, self._written = SummaryWriter(str(folder), purge_step=0), 0

    def catch_up(self, history: list[Round]) -> None:
        for index, past in list(enumerate(history))[self._written :]:
            values = {f"validation/{name}": value for name, value in past.metrics.items()}
            values |= {"training/loss": past.loss, "training/subspaces": len(past.sizes)}
            for name, value in values.items():
                self._writer.add_scalar(name, value, sum(one.steps for one in history[: index + 1]))
        self._written = len(history)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
