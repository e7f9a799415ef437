"""The HTTP interface."""

import asyncio
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from abn_client.api.access import Access
from abn_client.api.metrics import Metrics
from abn_client.api.options import Options
from abn_client.api.uploads import VIDEO_FIELD, receive_form
from abn_client.api.work import RETRY_AFTER, Job, State, WorkQueue, failure_of
from abn_client.outputs.rendering import FORMATS
from abn_client.session import Session
from abn_core import __version__
from abn_core.errors import DISK_FULL, AbnError

_CALLER_LEFT = 499
# A result's page holds the caller's text, and has no use for this origin.
_RESULT_HEADERS = {"Content-Security-Policy": "sandbox allow-scripts", "X-Content-Type-Options": "nosniff"}


class JobStatus(BaseModel):
    id: str
    state: State
    progress: float | None = Field(description="From 0 to 1; null while the video's length is unknown")
    done_seconds: float
    video_seconds: float | None
    detail: str | None = Field(description="Why it failed")

    @classmethod
    def of(cls, job: Job) -> "JobStatus":
        return cls(
            id=job.id,
            state=job.state,
            progress=min(1, job.done_seconds / job.video_seconds) if job.video_seconds else None,
            done_seconds=job.done_seconds,
            video_seconds=job.video_seconds,
            detail=job.failure.cause if job.failure else None,
        )


def _form_documentation() -> dict[str, Any]:
    """FastAPI cannot derive it, as the form is read as it arrives."""
    fields = {VIDEO_FIELD: {"type": "string", "format": "binary"}} | Options.model_json_schema()["properties"]
    schema = {"type": "object", "required": [VIDEO_FIELD], "properties": fields}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


def _result(job: Job) -> Response:
    if failure := job.failure:
        body = {"detail": failure.cause} | ({"result": part} if (part := job.partial_result()) else {})
        return JSONResponse(body, failure.status, RETRY_AFTER if failure.status == 503 else None)
    if job.state != "done":
        raise HTTPException(409, f"The job is {job.state}, so it has no result.")
    media_type = FORMATS[job.options.output_format].media_type
    return Response(job.result_path.read_bytes(), headers=_RESULT_HEADERS, media_type=media_type)


async def _until_gone(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _video_routes(work: WorkQueue, max_upload_bytes: int) -> APIRouter:
    router = APIRouter(prefix="/v1")

    async def accepted(request: Request) -> Job:
        in_query = request.query_params.multi_items()
        Options.of(in_query)  # before the upload
        job = work.reserve()
        try:
            form = await receive_form(request, job.video_path, max_upload_bytes)
            work.start(job, form.file_name or "", Options.of(in_query + form.fields).for_infer())
        except BaseException as error:
            work.discard(job)
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                raise HTTPException(507, "The server's disk is full. Try again later.", RETRY_AFTER) from None
            raise
        return job

    @router.post("/infer", openapi_extra=_form_documentation())
    async def infer(request: Request) -> Response:
        """Answers with what `abn-client infer --format json` prints. Closing the connection cancels the work."""
        job = await accepted(request)
        gone = asyncio.ensure_future(_until_gone(request))
        try:
            await asyncio.wait([asyncio.wrap_future(job.ended), gone], return_when=asyncio.FIRST_COMPLETED)
            if gone.done():
                raise ClientDisconnect
            return await run_in_threadpool(_result, job)
        finally:
            gone.cancel()
            work.discard(job)

    @router.post("/jobs", status_code=202, openapi_extra=_form_documentation())
    async def submit(request: Request, response: Response) -> JobStatus:
        """Takes what `/v1/infer` does, and answers as soon as the video has arrived."""
        job = await accepted(request)
        response.headers["Location"] = f"/v1/jobs/{job.id}"
        return JobStatus.of(job)

    @router.get("/jobs/{job_id}")
    def status(job_id: str) -> JobStatus:
        return JobStatus.of(work.find(job_id))

    @router.get("/jobs/{job_id}/result")
    def result(job_id: str) -> Response:
        """What `/v1/infer` would have answered; 409 until then."""
        return _result(work.find(job_id))

    @router.delete("/jobs/{job_id}")
    def cancel(job_id: str) -> JobStatus:
        """Cancels a job, or deletes one that has ended, with its result."""
        job = work.find(job_id)
        if job.ended.done():
            work.discard(job)
            return JobStatus.of(job)
        work.cancel(job)
        return JobStatus.of(job).model_copy(update={"state": "cancelled"})

    return router


def _answer_errors(app: FastAPI, metrics: Metrics) -> None:
    def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, AbnError):
            failure = failure_of(error)
            error = HTTPException(failure.status, failure.cause)
        elif not isinstance(error, HTTPException):
            error = HTTPException(_CALLER_LEFT, "The caller left.")
        metrics.refusals.labels(error.status_code).inc()
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)

    for kind in (AbnError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)


def new_app(session: Session, work: WorkQueue, metrics: Metrics, access: Access, max_upload_bytes: int) -> FastAPI:
    limit = f"Uploads of up to {max_upload_bytes / 1e6:g} MB."
    app = FastAPI(title="ABN Serve", version=__version__, description=limit, redoc_url=None)
    guards = [Depends(access.check), *([Depends(HTTPBearer(auto_error=False))] if access.token else [])]
    app.include_router(_video_routes(work, max_upload_bytes), dependencies=guards)
    _answer_errors(app, metrics)

    @app.get("/", include_in_schema=False)
    def page() -> HTMLResponse:
        return HTMLResponse(files("abn_client.api").joinpath("upload_page.html").read_bytes())

    @app.get("/health")
    async def health() -> dict[str, str]:
        """The process answers."""
        return {"status": "ok"}

    @app.get("/ready")
    def ready() -> dict[str, str]:
        """A model answers, and this is its fingerprint."""
        manifest = session.source.manifest() if session.source.urls else session.pipeline.manifest
        return {"model": manifest.fingerprint}

    @app.get("/metrics", dependencies=guards)
    def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
