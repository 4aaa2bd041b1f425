"""A run that holds only a model and a gallery. It has no split, since nothing was trained there."""

from lookalike.data.dataset import Dataset
from lookalike.data.split_file import write_split
from lookalike.models.network import Network
from lookalike.models.saving import save_network
from lookalike.planning.config import Config, write_config
from lookalike.storage.atomic import remove, write_bytes
from lookalike.storage.manifest import Manifest
from lookalike.storage.run_folder import RunFolder, locked


def begin_gallery_run(
    run: RunFolder, network: Network, config: Config, predictor: bytes | None, overwrite: bool
) -> None:
    run.check_can_start(overwrite)
    with locked(run.path):
        run.check_can_start(overwrite)
        run.set_old_run_aside()
        run.write_manifest(Manifest(asked=config.table(), hide_names=config.data.hide_names))
        write_split(run.split, Dataset([]))
        write_config(run.config, config)
        save_network(network, run.model)
        if predictor:
            write_bytes(run.predictor, predictor)
        remove(run.replaced)
