"""The training loop: seeded, resumable, and the same on one process or several."""

import io
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from rich.console import Console
from rich.progress import Progress
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from abn_core.config import ModelConfig
from abn_core.errors import AbnError
from abn_core.formats.checkpoint import SPLIT_FILE, Split, refuse_existing_model
from abn_core.model.network import Network, save_checkpoint
from abn_core.model.weights import read_weights_file
from abn_core.presets import TrainingConfig
from abn_core.support.atomic import write_bytes, write_text
from abn_core.support.console import log
from abn_core.training.batches import Batch, SampleMaker, collate

STATE_FILE = "training-state.pt"
_WARM_UP_SHARE = 0.05
_AVERAGED_SHARE = 0.1  # of all steps
_MAX_GRADIENT_NORM = 5.0
_MIN_STEPS_PER_EPOCH = 20


@dataclass(frozen=True)
class Job:
    network: Network
    config: ModelConfig
    training: TrainingConfig
    samples: Sequence[SampleMaker]
    # Given the network and the epoch. Its last figure picks the best epoch; without it, the last epoch wins.
    validate: Callable[[Network, int], dict[str, float]] | None
    identity: str  # of the annotations and the settings, so that only the same run is resumed
    features_digest: str  # and on the same features
    split: Split
    output: Path


def epoch_steps(samples: int, training: TrainingConfig) -> int:
    """With augmentation, a tiny data set is passed over several times an epoch."""
    return max(-(-samples // training.batch_windows), _MIN_STEPS_PER_EPOCH if training.stretch > 1 else 1)


@contextmanager
def training_device() -> Iterator[torch.device]:
    """Joins the process group when `torchrun` started us."""
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with ExitStack() as stack:
        if distributed.is_torchelastic_launched():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=4))
            stack.callback(distributed.destroy_process_group)
        torch.set_flush_denormal(True)  # masked attention makes many, and they slow a CPU by a fifth
        stack.callback(torch.set_flush_denormal, False)
        yield device


def wait_for_other_processes() -> None:
    if distributed.is_initialized():
        distributed.barrier()


class _Losses(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        head, module = self.network.config.head, self.network.boundary
        fused = self.network.fusion.fuse(batch.streams)["feature"]  # [all snippets, width]
        windows = fused.split([weights.shape[1] for weights in batch.resamplings])
        features = torch.stack([weights @ rows for weights, rows in zip(batch.resamplings, windows, strict=True)])
        size = head.windows_in_memory
        if len(features) <= size:
            return head.losses(module.logits(features, batch.time_scale), batch.labels)
        # Large windows pass a few at a time, and again in the backward pass, so the loss is still the whole batch's.
        parts = zip(features.split(size), batch.time_scale.split(size), strict=True)
        logits = [checkpoint(module.logits, *part, use_reentrant=False) for part in parts]
        return head.losses({name: torch.cat([each[name] for each in logits]) for name in logits[0]}, batch.labels)


def _rate_share(schedule: str, total_steps: int, step: int) -> float:
    if schedule == "constant":
        return 1.0
    warmed_up = min(1, (step + 1) / (_WARM_UP_SHARE * total_steps))
    return warmed_up * (1 + math.cos(math.pi * step / total_steps)) / 2


def _average(total_steps: int, averaged: Tensor, current: Tensor, step: Tensor | int) -> Tensor:
    """Forgets quickly at first, while the weights are still poor."""
    return averaged.lerp(current, 1 / max(1, min(_AVERAGED_SHARE * total_steps, int(step) / 4)))


def _log_for_tensorboard(folder: Path, epoch: int, scalars: dict[str, float]) -> None:
    """Not through SummaryWriter, whose thread meets a full disk with a traceback."""
    values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
    event, content = Event(wall_time=time.time(), step=epoch, summary=Summary(value=values)), io.BytesIO()
    RecordWriter(content).write(event.SerializeToString())
    write_bytes(folder / f"events.out.tfevents.{int(event.wall_time)}.epoch{epoch:06}", content.getvalue())


class Trainer:
    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device, training = job, device, job.training
        is_shared = distributed.is_initialized()
        self.rank, self.processes = (distributed.get_rank(), distributed.get_world_size()) if is_shared else (0, 1)
        if training.batch_windows < self.processes:
            raise AbnError(
                f"A batch of {training.batch_windows} cannot feed {self.processes} processes. Raise batch_windows."
            )
        self.network = job.network.to(device)
        self.steps = epoch_steps(len(job.samples), training)
        self.total_steps = self.steps * training.epochs
        self.average = None
        if training.average_weights:
            self.average = AveragedModel(self.network, avg_fn=partial(_average, self.total_steps))
        self.averaged: Any = self.average.module if self.average else self.network
        self.losses: nn.Module = _Losses(self.network)
        if is_shared:
            self.losses = nn.parallel.DistributedDataParallel(self.losses, broadcast_buffers=False)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), weight_decay=training.weight_decay, fused=True)
        self.scaler = torch.amp.GradScaler(enabled=device.type == "cuda")
        self.finished_epochs, self.best_score = 0, -math.inf

    def _parts(self) -> dict[str, Any]:
        return {"network": self.network, "averaged": self.averaged, "optimizer": self.optimizer, "scaler": self.scaler}

    def _resume(self) -> None:
        path = self.job.output / STATE_FILE
        if not path.exists():
            refuse_existing_model(self.job.output)
            return
        state = read_weights_file(path)
        if state.get("identity") != self.job.identity:
            raise AbnError(f"{self.job.output} holds a run with other data or settings. Choose another --output.")
        if "features" not in state:
            log.warning("%s does not record its features. If they changed, choose another --output.", self.job.output)
        elif state["features"] != self.job.features_digest:
            raise AbnError(f"The features changed since the run in {self.job.output} began. Choose another --output.")
        if not state["finished_epochs"]:  # it only marks the folder, and the job may start from other weights
            return
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.finished_epochs, self.best_score = state["finished_epochs"], state["best_score"]

    def _save_state(self) -> None:
        state = {name: part.state_dict() for name, part in self._parts().items()}
        state |= {"identity": self.job.identity, "finished_epochs": self.finished_epochs, "best_score": self.best_score}
        content = io.BytesIO()  # torch's own writer turns a full disk into an error without a cause
        torch.save(state | {"features": self.job.features_digest}, content)
        write_bytes(self.job.output / STATE_FILE, content.getvalue())

    def _start_schedules(self) -> None:
        """Both follow from the step, so neither is stored."""
        training, step = self.job.training, self.finished_epochs * self.steps
        self.optimizer.param_groups[0]["initial_lr"] = training.learning_rate
        share = partial(_rate_share, training.schedule, self.total_steps)
        self.schedule = LambdaLR(self.optimizer, share, last_epoch=step - 1)
        if self.average:
            self.average.n_averaged.fill_(step)

    def _batches(self, epoch: int) -> Iterator[Batch]:
        """All randomness follows from the seed and the epoch, which is what makes resuming exact."""
        training, samples = self.job.training, self.job.samples
        order = np.random.default_rng([training.seed, epoch]).permutation(len(samples))
        random = np.random.default_rng([training.seed, epoch, self.rank + 1])
        torch.manual_seed(int(random.integers(2**31)))
        for indices in np.resize(order, (self.steps, training.batch_windows)):
            yield collate([samples[index](random) for index in indices[self.rank :: self.processes]], self.device)

    def _step(self, batch: Batch) -> dict[str, float]:
        with torch.autocast(self.device.type, torch.float16, enabled=self.device.type == "cuda"):
            terms = self.losses(batch)
        self.optimizer.zero_grad()
        self.scaler.scale(torch.stack(list(terms.values())).sum()).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        if self.average:
            self.average.update_parameters(self.network)
        return {name: value.item() for name, value in terms.items()}

    def _train_epoch(self, epoch: int) -> dict[str, float]:
        self.network.train()
        means: dict[str, float] = defaultdict(float)
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=self.rank > 0 or not console.is_terminal) as progress:
            task = progress.add_task("", total=self.steps)
            for batch in self._batches(epoch):
                terms = self._step(batch)
                if not math.isfinite(loss := sum(terms.values())):
                    raise AbnError(f"The loss became {loss} in epoch {epoch + 1}. Lower training.learning_rate.")
                for name, value in terms.items():
                    means[name] += value / self.steps
                progress.update(task, advance=1, description=f"epoch {epoch + 1}, loss {loss:.3f}")
        return means

    def _finish_epoch(self, terms: dict[str, float]) -> None:
        job = self.job
        scores = job.validate(self.averaged.eval(), self.finished_epochs) if job.validate else {}
        # A tie goes to the later epoch: a few easy videos are all found long before the scores settle.
        if is_best := (score := [self.finished_epochs, *scores.values()][-1]) >= self.best_score:
            self.best_score = score
            save_checkpoint(self.averaged, job.config, job.output)
        self._save_state()
        scalars = {f"loss/{name}": value for name, value in terms.items()}
        scalars |= {f"validation/{name}": value for name, value in scores.items()}
        _log_for_tensorboard(job.output / "tensorboard", self.finished_epochs, scalars)
        figures = [f"{name} {value:.3f}" for name, value in terms.items()] + [f"{k} {v:.1f}" for k, v in scores.items()]
        saved = " (saved)" if is_best else ""
        log.info("Epoch %d/%d: %s%s", self.finished_epochs, job.training.epochs, ", ".join(figures), saved)

    def claim_output(self) -> None:
        """Takes up an earlier run there, or marks the folder, so that a kill in the first epoch is resumed too."""
        self._resume()
        wait_for_other_processes()
        if self.rank == 0 and self.finished_epochs == 0:
            self._save_state()
        if self.rank == 0:
            write_text(self.job.output / SPLIT_FILE, self.job.split.model_dump_json(indent=1) + "\n")

    def train(self, last_epoch: int) -> None:
        """The schedule is that of all the job's epochs, wherever it stops."""
        if self.finished_epochs:
            log.info("Resuming after epoch %d of %d.", self.finished_epochs, self.job.training.epochs)
        self._start_schedules()
        while self.finished_epochs < last_epoch:
            terms = self._train_epoch(self.finished_epochs)
            self.finished_epochs += 1
            if self.rank == 0:
                self._finish_epoch(terms)
        wait_for_other_processes()

    def run(self) -> None:
        self.claim_output()
        self.train(self.job.training.epochs)
