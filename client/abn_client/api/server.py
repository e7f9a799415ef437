"""Loads the model, and runs uvicorn until it is told to stop."""

from contextlib import closing, suppress
from dataclasses import replace

import uvicorn

from abn_client.api.access import Access
from abn_client.api.metrics import Metrics
from abn_client.api.routes import new_app
from abn_client.api.uploads import uploads_folder
from abn_client.api.work import WorkQueue
from abn_client.model_source import ModelSource
from abn_client.session import Session
from abn_core.support.addresses import host_and_port, listening
from abn_core.support.console import log

_RETRY_SECONDS = 180  # an accepted video outlasts a restart of the only Triton
_DRAIN_SECONDS = 25


def serve(source: ModelSource, access: Access, host: str, port: int, max_upload_bytes: int, max_waiting: int) -> None:
    source = replace(source, connection=replace(source.connection, retry_seconds=_RETRY_SECONDS))
    listening(host, port, "--port").close()  # a port that is taken should not wait for the model to load
    with Session(source) as session, uploads_folder() as folder, suppress(KeyboardInterrupt):
        _ = session.pipeline.extractor, session.pipeline.network()  # it must take video, and give proposals
        with closing(WorkQueue(session, folder, max_waiting, metrics := Metrics())) as work:
            app = new_app(session, work, metrics, access, max_upload_bytes)
            config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS)
            with listening(host, port, "--port") as listener:
                fingerprint = session.pipeline.manifest.fingerprint
                log.info("Ready: model %s at http://%s", fingerprint, host_and_port(host, port))
                uvicorn.Server(config).run([listener])
