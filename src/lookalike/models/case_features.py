"""Only until the encoder uses `FeatureCache`."""

from lookalike.models.feature_cache import FeatureCache

features_of = FeatureCache
FeatureCache.of_case = lambda self, row: self.image_batches(__import__("numpy").array([row]))


class _Old(type):
    def __instancecheck__(cls, features):
        return features.images.has_cases


class CaseFeatures(metaclass=_Old):
    pass
