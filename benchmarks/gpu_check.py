"""Checks fp16 against fp32 and times each stage on a GPU: `python benchmarks/gpu_check.py`.

It needs only torch and transformers. The pretrained models have their real sizes and seeded weights; flow, pooling,
fusion, the boundary network and the CUDA graphs are the product's own code. Without a GPU it checks parity alone.
"""

import copy
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from abn_core.engines.pytorch import CudaGraph  # noqa: E402
from abn_core.model.boundary import BoundaryNetwork  # noqa: E402
from abn_core.model.fusion import Fusion  # noqa: E402
from abn_core.model.motion import motion_map  # noqa: E402
from abn_core.model.pooling import pool_agents, select_agents  # noqa: E402

CONFIG = json.loads(
    (ROOT / "abn_core/data/starter/config.json").read_text(), object_hook=lambda keys: SimpleNamespace(**keys)
)
GROUP = CONFIG.extractor.detector.every_snippets
TARGET_SNIPPETS_PER_SECOND, TARGET_SPEED_UP, MIN_COSINE = 2000, 3, 0.999


def pixels(frames: Tensor, like: nn.Module) -> Tensor:
    return (frames.float().permute(0, 3, 1, 2) / 58 - 2).to(next(like.parameters()).dtype)


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        resnet = transformers.ResNetConfig(out_features=["stage4"])
        self.detr = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=resnet))
        for name, buffer in self.detr.named_buffers():
            if name.endswith("normalization.weight"):
                buffer.fill_(0.5)  # untrained norms would let activations outgrow fp16

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        found = self.detr(pixel_values=pixels(frames, self))
        return found.pred_boxes.float(), found.logits.float().softmax(dim=-1)[..., 1]


class Backbone(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.vision = transformers.XCLIPVisionModel(transformers.XCLIPVisionConfig(num_frames=1))

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        tokens = F.layer_norm(
            self.vision(pixel_values=pixels(frames[:, 1], self)).last_hidden_state[:, 1:].float(), (768,)
        )
        return (torch.cat([tokens.mT.unflatten(2, (7, 7)), motion_map(frames[:, 0], frames[:, 1], 7)], dim=1),)


class Fused(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        CONFIG.network.stream_names = ["environment", "agents", "agent_scores"]
        self.fusion = Fusion(CONFIG.network)

    def forward(self, feature_map: Tensor, boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
        boxes, scores = select_agents(boxes, scores, CONFIG.extractor.detector)
        streams = {"environment": feature_map.mean(dim=(2, 3)), "agents": pool_agents(feature_map, boxes, scores)}
        return (self.fusion(streams | {"agent_scores": scores})["feature"],)


class Boundary(BoundaryNetwork):
    def forward(self, *inputs: Any) -> Any:
        return tuple(super().forward(*inputs).values())


def picture(*shape: int) -> Tensor:
    """Smooth, as a photograph is."""
    *leading, height, width = shape
    coarse = torch.rand(torch.Size(leading).numel(), 3, 12, 12)
    return (
        (255 * F.interpolate(coarse, (height, width), mode="bilinear"))
        .byte()
        .permute(0, 2, 3, 1)
        .reshape(*shape, 3)
        .contiguous()
    )


def seconds_per_call(calls: list[Callable[[], object]], repeats: int = 20) -> float:
    """With two calls, one copies while the other computes, as the client's two workers do."""
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: call(), calls))
        started = time.perf_counter()
        list(pool.map(lambda call: [call() for _ in range(repeats)], calls))
    return (time.perf_counter() - started) / repeats / len(calls)


@torch.no_grad()
def eager(module: nn.Module, inputs: list[Tensor], device: str) -> list[Tensor]:
    return [each.cpu() for each in module(*(each.to(device) for each in inputs))]


def main() -> int:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    snippets, detector, fused = GROUP * (16 if device == "cuda" else 1), CONFIG.extractor.detector, Fused()
    boundary, layout = CONFIG.network.boundary, fused.fusion.layout
    stages: dict[str, tuple[nn.Module, list[Tensor]]] = {
        "detector": (Detector(), [picture(snippets // GROUP, detector.height_pixels, detector.width_pixels)]),
        "backbone": (Backbone(), [picture(snippets, 2, 224, 224)]),
        "fusion": (
            fused,
            [torch.rand(snippets, 792, 7, 7), torch.rand(snippets, 100, 4).sort().values, torch.rand(snippets, 100)],
        ),
        "boundary": (
            Boundary(boundary, layout),
            [torch.randn(8, boundary.window_steps, layout.width), torch.ones(8, 2)],
        ),
    }
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "snippets": snippets,
    }
    for name, (module, inputs) in stages.items():
        full = module.eval().to(device)
        mixed = copy.deepcopy(full).half() if name in ("detector", "backbone") else full
        graphs = [CudaGraph(mixed, inputs) for _ in range(2)] if device == "cuda" else []
        outputs = zip(
            eager(full, inputs, device), graphs[0](inputs) if graphs else eager(mixed, inputs, device), strict=True
        )
        report[name] = {"cosine": min(F.cosine_similarity(a.flatten(1), b.flatten(1)).min().item() for a, b in outputs)}
        if graphs:
            report[name]["eager_fp32_ms"] = 1000 * seconds_per_call([partial(eager, full, inputs, device)])
            report[name]["graph_ms"] = 1000 * seconds_per_call([partial(graph, inputs) for graph in graphs])
    report["snippets_per_second"] = report["speed_up"] = "not measured"
    if device == "cuda":
        slow, fast = (sum(report[name][key] for name in stages) for key in ("eager_fp32_ms", "graph_ms"))
        report["snippets_per_second"] = {"measured": 1000 * snippets / fast, "H100 target": TARGET_SNIPPETS_PER_SECOND}
        report["speed_up"] = {"measured": slow / fast, "H100 target": TARGET_SPEED_UP}
    print(json.dumps(report, indent=1))
    return 0 if all(report[name]["cosine"] >= MIN_COSINE for name in stages) else 1


if __name__ == "__main__":
    sys.exit(main())
