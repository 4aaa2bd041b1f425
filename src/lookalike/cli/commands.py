"""All commands."""

from cyclopts import App

from lookalike.cli import segment
from lookalike.cli.audit import audit
from lookalike.cli.compare import compare
from lookalike.cli.embedding import cluster, embed, index
from lookalike.cli.labels import labels
from lookalike.cli.predict import predict
from lookalike.cli.remove import remove
from lookalike.cli.scoring import evaluate, score
from lookalike.cli.search import explain, search
from lookalike.cli.serve import serve
from lookalike.cli.training import demo, inspect, run, train
from lookalike.cli.upkeep import cache, export, fetch, relocate

app = App(
    name="lookalike",
    help="Interpretable image similarity. A research tool, not a medical device.",
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)

for _command in (
    *(demo, inspect, run, train, evaluate, score, compare, audit, labels),
    *(index, embed, cluster, remove, search, explain, predict, serve, segment.app),
    *(export, fetch, relocate, cache),
):
    app.command(_command)
