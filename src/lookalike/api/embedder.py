"""A model as a step of a scikit-learn pipeline."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from lookalike.api.images import Images
from lookalike.api.model import Model, from_backbone, load
from lookalike.config.options import AnyPath
from lookalike.inference.model_folder import holds_model
from lookalike.io.tables import is_frame


class Embedder(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that turns images into embeddings.

    Fitting only opens the model and learns nothing, so cross-validate on images that the model was not trained on.

    Args:
        model: A `Model`, the path of a run or of a `model/` folder, or a backbone as `from_backbone` takes it. The
            default is the pretrained backbone that training starts from.
        appearance: How much of the similarity, from 0 to 1, comes from appearance rather than diagnosis. By default the
            model's own share is used.
        device: The device on which to load the model: `"cpu"`, `"cuda"` or `"mps"`. It is ignored if `model` is a
            `Model`.
    """

    def __init__(
        self, model: Model | AnyPath | None = None, *, appearance: float | None = None, device: str | None = None
    ) -> None:
        self.model, self.appearance, self.device = model, appearance, device

    def fit(self, X: Images, y: Any = None) -> "Embedder":
        """Open the model.

        Args:
            X: Not used.
            y: Not used.

        Returns:
            This transformer.
        """
        if isinstance(self.model, Model):
            self.model_ = self.model
        elif isinstance(self.model, str | Path) and holds_model(Path(self.model)):
            self.model_ = load(self.model, device=self.device)
        else:
            self.model_ = from_backbone(self.model, device=self.device)
        return self

    def transform(self, X: Images) -> np.ndarray:
        """Embed the images.

        Args:
            X: The images, one for each row, in any form that `Model.embed` takes, or as a DataFrame with a single
                column.

        Returns:
            The embeddings as a float32 array (N, D), with one row for each image.
        """
        check_is_fitted(self)
        rows = X.to_numpy() if is_frame(X) and X.shape[1] == 1 else X
        return self.model_.embed(list(rows) if getattr(rows, "ndim", 0) > 2 else rows, self.appearance)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the embedding's columns.

        Args:
            input_features: Not used.

        Returns:
            A name for each of the D columns, made of its subspace and its index there, such as `diagnosis_0`.
        """
        subspaces = zip(self.model_.subspace_names, self.model_.subspace_sizes, strict=True)
        return np.array([f"{name}_{index}" for name, size in subspaces for index in range(size)], object)
