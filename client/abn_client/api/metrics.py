"""What Prometheus scrapes."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_BUCKET_SECONDS = (0.5, 1, 2, 5, 10, 30, 60, 180, 600, 1800)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.videos = Counter("abn_api_videos", "Accepted videos, by how they ended", ["state"], registry=registry)
        self.refusals = Counter("abn_api_refusals", "Requests that got an error", ["status"], registry=registry)
        self.video_seconds = Counter("abn_api_video_seconds", "Footage that was read", registry=registry)
        self.active = Gauge("abn_api_active_videos", "Being uploaded, waiting or in progress", registry=registry)
        self.wait = Histogram("abn_api_wait_seconds", "In the queue", buckets=_BUCKET_SECONDS, registry=registry)
        self.work = Histogram("abn_api_work_seconds", "In the pipeline", buckets=_BUCKET_SECONDS, registry=registry)
