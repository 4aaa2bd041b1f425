"""ADSL's rule for when to split."""

from dataclasses import dataclass


@dataclass
class Plateau:
    patience: int
    best: float = -1.0
    best_round: int = 0
    armed: bool = False

    def update(self, index: int, score: float) -> bool:
        """Whether this round lies on a plateau that has not yet been acted on."""
        if score > self.best:
            self.best, self.best_round, self.armed = score, index, True
        return self.armed and index >= self.best_round + self.patience

    def disarm(self) -> None:
        """Until a new best score. Otherwise every later round would split too."""
        self.armed = False
