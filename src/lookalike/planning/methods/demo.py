"""The settings of the demo."""

# A small network that learns from scratch, so that nothing is downloaded.
DEMO_SETTINGS = {
    "data.synthetic": True,
    "backbone.name": "resnet10t",
    "backbone.pretrained": False,
    "backbone.stage": 2,
    "backbone.neck": 0,
    "views.image_size": "64x80",
    "views.min_crop_area": 0.7,
    "batch.classes": 8,
    "optimiser.rate": 3e-3,
}
