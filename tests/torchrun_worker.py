"""Started by torchrun. Runs each command of a JSON file, and stores what this process saw of it."""

import json
import os
import sys
from pathlib import Path

import torch
from helpers import stalled

from lookalike.api import opening
from lookalike.cli import main
from lookalike.networks.opening import graph_in
from lookalike.report import page
from lookalike.training import checkpoint, loop, trainer
from lookalike.training.optimiser import set_learning_rates
from lookalike.training.stepping import Stepper


def watch(patch):
    """Returns a dict that will hold two steps' gradients, the last state, and the number of writes."""
    seen = {"writes": 0}
    backward, restore, write = Stepper.backward, trainer.Trainer.restore_best, checkpoint.write_checkpoint

    def watched_backward(self, *arguments):
        result = backward(self, *arguments)
        # DDP treats its first step apart. With the weights held still, the second can be compared too.
        parameters = [*self._trainable.parameters(), *self._objective.parameters()]
        if len(steps := seen.setdefault("gradients", [])) < 2:
            steps.append([own.grad.cpu().clone() for own in parameters if own.grad is not None])
        return result

    def held_rates(optimiser, settings, progress, step):
        set_learning_rates(optimiser, settings, progress if step else 0, step)

    def watched_restore(self):
        restore(self)
        seen["state"] = {key: self.state_dict()[key] for key in ("model", "objective", "schedule", "sizes")}

    def counted_write(*arguments):
        seen["writes"] += 1
        write(*arguments)

    patch(loop, "set_learning_rates", held_rates)
    patch(Stepper, "backward", watched_backward)
    patch(trainer.Trainer, "restore_best", watched_restore)
    patch(checkpoint, "write_checkpoint", counted_write)
    patch(trainer, "validate", stalled(trainer.validate))
    return seen


if __name__ == "__main__":
    plan = Path(sys.argv[1])
    torch.distributed.init_process_group("gloo")
    seen = watch(setattr)
    page.report_plots = lambda *_: {}
    for name, arguments in json.loads(plan.read_text()).items():
        # Tracing is slow, so only one `run` and one `train` do it.
        opening.graph_in = graph_in if name in ("run", "cut") else lambda *_: None
        main(arguments)
        torch.save(seen, plan.with_name(f"{name}-{os.environ['RANK']}.pt"))
        seen.clear()
        seen["writes"] = 0
    torch.distributed.destroy_process_group()
