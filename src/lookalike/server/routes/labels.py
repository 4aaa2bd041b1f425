"""Routes that label. The guard refuses other origins here as everywhere."""

import shlex
from typing import Annotated
from urllib.parse import quote

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from lookalike.server import schemas
from lookalike.server.routes.media import Csv
from lookalike.server.uploads import Uploads
from lookalike.server.workers import Workers

Count = Annotated[int, Query(ge=1, le=100)]
_NEW_LABEL = {"required": True, "content": {"application/json": {"schema": schemas.NewLabel.model_json_schema()}}}


def add_routes(app: FastAPI, on: Workers, uploads: Uploads) -> None:
    @app.get("/api/labels")
    async def summary() -> schemas.Labels:
        """The labels to choose from, and the latest edits."""
        return await on.gallery(lambda service: service.labels.summary())

    # The body is read as an upload is, since FastAPI would take one of any size.
    @app.post("/api/labels", openapi_extra={"requestBody": _NEW_LABEL})
    async def give(request: Request, content: Annotated[bytes, Depends(uploads.body)]) -> schemas.Edit:
        """Label cases. The edit is on disk when this answers."""
        # No form can send this type, and another origin's script would need a consent that it never gets.
        if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
            raise HTTPException(415, "Send the edit with the header Content-Type: application/json.")
        try:
            new = schemas.NewLabel.model_validate_json(content)
        except ValidationError as error:
            raise RequestValidationError(error.errors(include_input=False, include_context=False)) from None
        return await on.edits(lambda service: service.labels.give(new))

    @app.delete("/api/labels/{number}")
    async def undo(number: int) -> schemas.Edit:
        """Undo an edit, unless a later one has touched its cases."""
        return await on.edits(lambda service: service.labels.undo(number))

    @app.get("/api/labels/doubts")
    async def doubts(count: Count = 12) -> list[schemas.Doubt] | None:
        """The audit's doubts that nobody has answered; null before an audit."""
        return await on.survey(lambda service: service.labels.doubts(count))

    @app.get("/api/labels/next")
    async def suggestions(count: Count = 12, skip: Annotated[tuple[str, ...], Query()] = ()) -> list[schemas.CaseFacts]:
        """The unlabelled cases that are most useful to label, without those in `skip`."""
        return await on.survey(lambda service: service.labels.suggestions(count, list(skip)))

    @app.get("/api/labels/table", response_class=Csv)
    async def table() -> Response:
        """All cases with their present labels. The header `Run-Flags` has what `run` needs besides, URL-encoded."""
        content, flags = await on.survey(lambda service: service.labels.table())
        return Csv(content, headers={"run-flags": quote(shlex.join(flags))})
