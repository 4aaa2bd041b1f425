"""Routes that show images."""

from typing import Annotated

from fastapi import Depends, FastAPI, Query, Response

from lookalike.server import schemas
from lookalike.server.routes.media import TAKES_AN_IMAGE, Jpeg, Png
from lookalike.server.uploads import Uploads
from lookalike.server.workers import Workers


def add_routes(app: FastAPI, on: Workers, uploads: Uploads) -> None:
    body = Depends(uploads.body)

    @app.post("/api/view", response_class=Jpeg, **TAKES_AN_IMAGE)
    async def view(image: Annotated[bytes, body], shown: Annotated[schemas.ShownCase, Query()]) -> Response:
        """The image in the body as lookalike reads it, since a browser cannot show every format."""
        return Jpeg(await on.model(lambda service: service.pictures.upload(image, shown)))

    @app.post("/api/display", **TAKES_AN_IMAGE)
    async def display(image: Annotated[bytes, body]) -> schemas.Display:
        """How many frames the image in the body has, whether it takes a window, and which it has."""
        return await on.model(lambda service: service.pictures.display_of_image(image))

    @app.post("/api/mask", response_class=Png, **TAKES_AN_IMAGE)
    async def mask(image: Annotated[bytes, body]) -> Response:
        """The predicted mask of the image in the body, at its own size, as 0 and 255."""
        return Png(await on.model(lambda service: service.pictures.mask(image)))

    @app.get("/api/cases/{case_id}/preview", response_class=Jpeg)
    async def preview(case_id: str) -> Response:
        """The small picture that the gallery keeps."""
        return Jpeg(await on.previews(lambda service: service.pictures.preview(case_id)))

    @app.get("/api/cases/{case_id}/image", response_class=Jpeg)
    async def image(case_id: str, shown: Annotated[schemas.ShownCase, Query()]) -> Response:
        """A larger picture, if the case's file is still there."""
        return Jpeg(
            await (on.model if shown.mask else on.files)(lambda service: service.pictures.image(case_id, shown))
        )

    @app.get("/api/cases/{case_id}/display")
    async def display_of_case(case_id: str, number: Annotated[int, Query(ge=0)] = 0) -> schemas.Display:
        """How many images a case has, their window, and the slide of the one with this number."""
        return await on.files(lambda service: service.pictures.display_of_case(case_id, number))

    @app.get("/api/cases/{case_id}/slide", response_class=Jpeg)
    async def slide(case_id: str, asked: Annotated[schemas.Region, Query()]) -> Response:
        """A part of the slide that the case is, or is a tile of."""
        return Jpeg(await on.files(lambda service: service.pictures.region(case_id, asked)))
