"""The gallery that `serve DATA` builds for images without a run. It is kept in the cache and updated at each start."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lookalike.api.gallery import begin_gallery_run
from lookalike.api.model import Model, load
from lookalike.api.opening import ensure_graph, open_encoder
from lookalike.config.options import UNTRAINED, BrowseOptions, given_settings
from lookalike.config.plan import resolve_model
from lookalike.config.request import make_request
from lookalike.config.rules import DataSummary
from lookalike.data.cases import CaseFiles, open_case
from lookalike.data.dataset import Case, Dataset
from lookalike.data.planes import VolumeFacts, choose_planes_and_sequences, facts_of_volumes, open_as_seen
from lookalike.data.reading import read_dataset
from lookalike.data.views import Views, batch_size_for, read_pictures, suitable_flips
from lookalike.gallery.indexing import index_dataset
from lookalike.gallery.store import Gallery
from lookalike.gallery.updating import Watch
from lookalike.inference.encoder import Encoder
from lookalike.inference.graph import RECORD_FILE
from lookalike.io.files import absolute
from lookalike.io.pictures import Picture
from lookalike.io.reader import UnreadableImage
from lookalike.io.video import seconds_of
from lookalike.networks.devices import choose_runtime
from lookalike.networks.encoder import TorchBackend
from lookalike.networks.opening import device_for_a_second_thread, device_name, device_of
from lookalike.networks.pixels import randomly_jittered
from lookalike.settings import merge, nest, updated
from lookalike.storage.atomic import remove
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, locked
from lookalike.training.finishing import fit_whitening, views_for_whitening

# These samples are small, since the page can show no results until the whitening has been fitted.
_IMAGES_FOR_WHITENING, _PAIRS_FOR_WHITENING, _IMAGES_FOR_PLAN = 300, 100, 24
# Sections need a whole volume to be read, so fewer cases provide the images.
_VOLUMES_FOR_WHITENING = 16
# Making a graph and trying it in bfloat16 takes about as long as it saves on this many images.
_FEWEST_CASES_FOR_A_GRAPH = 300
_FRAMES_IN_A_RUN = 12


class CachedGallery:
    """A run in the cache that holds an untrained model and a gallery of one folder or table."""

    def __init__(
        self, data: Path, options: BrowseOptions, hide_names: bool, device: str | None, cache_dir: Path | None
    ) -> None:
        """List the images without embedding them, so that a mistake in the data shows before the server starts."""
        # A budget in steps keeps the image size from depending on a time limit.
        fixed = {"method": UNTRAINED, "budget": {"steps": 1}, "data": {"source": str(data)}}
        self._request, self._device = make_request(merge(nest(given_settings(BrowseOptions, options)), fixed)), device
        folder_labels = options.get("folder_labels")
        self._folder_labels = not hide_names if folder_labels is None else folder_labels
        self._dataset, self._cache = read_dataset(self._request.data, labelled=False), Cache(cache_dir)
        # The cases are shuffled, so that a gallery which is still filling is a fair sample of the data.
        cases = self._dataset.cases
        self._dataset.cases = _shuffled(cases)
        self.run = RunFolder(self._cache.path("gallery", self._request.table(), self._folder_labels))
        if self.run.marker.exists():
            whitened_on = self.run.read_manifest().whitened_on or _IMAGES_FOR_WHITENING
            # Start again if the data have grown so much that the whitening could use twice as many images.
            if 2 * whitened_on <= min(len(cases), _IMAGES_FOR_WHITENING):
                with locked(self.run.path):
                    remove(self.run.gallery)
                    remove(self.run.model)
        self._cache.has(self.run.path)

    def fill(self, watch: Watch) -> None:
        """Bring the gallery up to date with the data, after creating the model if needed. `watch` gets the progress."""
        self._encoder = encoder = self._open_model() if self.run.model.exists() else self._create_model(watch)
        watch(0, len(self._dataset))  # If an earlier start left a gallery, the watcher now calls `model`.
        awaits_graph = not (self.run.model / RECORD_FILE).exists() and device_of(encoder) == "cpu"

        def watch_and_switch(done: int, total: int) -> None:
            """A new model embeds its first images in PyTorch, so that the first results need not wait for its graph."""
            nonlocal awaits_graph
            watch(done, total)
            if awaits_graph and total - done >= _FEWEST_CASES_FOR_A_GRAPH and Gallery.exists(self.run.gallery):
                encoder.backend, awaits_graph = self._open_model().backend, False

        source = absolute(self._request.data.source)
        index_dataset(
            self.run,
            encoder,
            self._dataset,
            source,
            prune=True,
            dry_run=False,
            folder_labels=self._folder_labels,
            cache_dir=self._cache.folder,
            watch=watch_and_switch,
            mirrors=True,
        )
        if awaits_graph:  # The next start will use the graph.
            self._open_model()

    def model(self) -> Model:
        """Return the model with which another thread can search the gallery, once `fill` has stored the first cases."""
        if device_of(self._encoder) == "cpu":
            return Model(self._encoder, self.run)
        return load(self.run.path, device=device_for_a_second_thread(self._device))

    def _open_model(self) -> Encoder:
        if device_name(self._device) == "cpu":
            ensure_graph(self.run.path, self._dataset.cases)
        return open_encoder(self.run.path, self._device)

    def _create_model(self, watch: Watch) -> Encoder:
        """Build the untrained model, fit its whitening on a sample of the images, and save it as the cached run."""
        watch(0, len(self._dataset))
        request, runtime = self._request, choose_runtime(self._device, "float32")
        sample = Dataset(self._dataset.cases[:_IMAGES_FOR_WHITENING])
        views_of_volumes = choose_planes_and_sequences(list(_volumes_in(sample)), request.views)
        if any(views_of_volumes.values()):
            sample = Dataset(sample.cases[:_VOLUMES_FOR_WHITENING])
        pictures = partial(_whitening_batches, sample)
        small_views = Views(updated(request.views, image_size=64))
        if not (first := list(islice(chain.from_iterable(pictures(small_views)), _IMAGES_FOR_PLAN))):
            sample.drop_skipped()
        grey = np.stack([small_views.evaluation_view(picture.reduced).mean(axis=2) for picture in first])
        plan = resolve_model(
            request,
            DataSummary(
                len(self._dataset),
                0,
                0,
                [],
                np.array([picture.size for picture in first]),
                flips=suitable_flips(grey, np.arange(len(first))),
                label_kind=self._dataset.kind,
                largest_case=int(self._dataset.has_cases),
                views_of_volumes=views_of_volumes,
            ),
            runtime,
        )
        network = plan.build().to(runtime.device)
        encoder = Encoder(TorchBackend(network))
        # The whitening needs only statistics of the features, for which a CPU's bfloat16 is exact enough.
        runtime = choose_runtime("cpu") if runtime.device.type == "cpu" else runtime

        def frozen(views: list[np.ndarray], rng: np.random.Generator | None = None) -> Tensor:
            watch(0, len(self._dataset))
            pixels = runtime.send(np.stack(views))
            if rng:
                pixels = randomly_jittered(pixels, [rng] * len(views), encoder.views.settings, runtime)
            with runtime.autocast():
                return network.frozen(pixels)

        def features() -> Iterator[tuple[Tensor, list[Tensor]]]:
            views, rng, pairs = encoder.views, np.random.default_rng(0), 0
            batches = [[picture.reduced for picture in batch] for batch in pictures(views)]
            repeats = views_for_whitening(plan.config, sum(map(len, batches)))
            for images in batches:
                wanted = range(repeats if repeats > 1 or pairs < _PAIRS_FOR_WHITENING else 0)
                augmented = [frozen([views.training_view(image, rng) for image in images], rng) for _ in wanted]
                pairs += len(images) * len(augmented)
                yield frozen(list(map(views.evaluation_view, images))), augmented

        with torch.no_grad():
            fit_whitening(network, plan.config, features(), runtime)
        begin_gallery_run(self.run, encoder, plan.config, None, overwrite=True)
        self.run.update_manifest(whitened_on=len(sample), grouped_by=self._dataset.grouped_by)
        return encoder


def _shuffled(cases: list[Case]) -> list[Case]:
    """Shuffle the cases. A video's frames stay in short runs, since a jump to another time is slow to decode."""

    def run_of(row: int) -> object:
        path = cases[row].path
        return row if seconds_of(path) is None else (path.parent, row // _FRAMES_IN_A_RUN)

    runs = [list(rows) for _, rows in groupby(range(len(cases)), run_of)]
    return [cases[row] for number in np.random.default_rng(0).permutation(len(runs)) for row in runs[number]]


def _volumes_in(sample: Dataset) -> Iterator[VolumeFacts]:
    """Yield the facts about the volumes of the sample's first readable cases."""
    for item in sample.inputs()[:_VOLUMES_FOR_WHITENING]:
        with suppress(UnreadableImage):
            yield facts_of_volumes(open_case(item)) if isinstance(item, CaseFiles) else ()


def _whitening_batches(sample: Dataset, views: Views) -> Iterator[list[Picture]]:
    """Yield the sample's pictures in batches.

    Cases of several images give evenly spaced images, so that the total is about `_IMAGES_FOR_WHITENING`.
    """
    if not sample.has_cases:
        yield from read_pictures(views, [case.path for case in sample.cases], sample.skipped)
    for case_files in (item for item in sample.inputs() if isinstance(item, CaseFiles)):
        try:
            contents = open_as_seen(case_files, views.settings)
            contents.thin_out(max(1, len(contents.parts) * len(sample) // _IMAGES_FOR_WHITENING))
            pictures = [
                Picture(case_files.path, "", image.size, image)
                for image in contents.reduced(views)
                if image is not None
            ]
        except UnreadableImage as error:
            pictures, sample.skipped[str(case_files)] = [], error.reason
        yield from (
            pictures[start : start + batch_size_for(views)] for start in range(0, len(pictures), batch_size_for(views))
        )
