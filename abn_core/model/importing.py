"""Converts checkpoints of mmaction2's BMN and of the authors' ABN and AOE-Net."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from abn_core.config import ModelConfig, NetworkConfig
from abn_core.errors import AbnError, UsageError
from abn_core.formats.checkpoint import refuse_existing_model
from abn_core.model.extractors.text import embed_vocabulary
from abn_core.model.network import Network, save_checkpoint
from abn_core.model.weights import load_every_key, read_weights_file
from abn_core.presets import Recipe, load_recipe
from abn_core.support.console import log
from abn_core.support.settings import merged

_RENAMES = {
    r"x_1d_b\.": "boundary.trunk.base.",
    r"x_1d_s\.": "boundary.trunk.start.",
    r"x_1d_e\.": "boundary.trunk.end.",
    r"x_1d_p\.": "boundary.trunk.proposal.",
    r"x_3d_p\.0\.": "boundary.matching.",
    r"x_2d_p\.0\.": "boundary.reduce.",
    r"x_2d_p\.2\.": "boundary.map_convs.0.",
    r"x_2d_p\.4\.": "boundary.map_convs.1.",
    r"x_2d_p\.6\.": "boundary.confidence.",
    r"agents_fuser\.layers\.0\.": "fusion.encoders.agents.",
    r"objs_fuser\.layers\.0\.": "fusion.encoders.objects.",
    r"agents_environment_fuser\.layers\.0\.": "fusion.encoders.interaction.",
    r"env_linear\.": "fusion.projections.environment.",
    r"agent_linear\.": "fusion.projections.agents.",
    r"obj_linear\.": "fusion.projections.objects.",
}
_UNUSED = re.compile(r"sample_mask$|bm_mask$|objs_environment_fuser\.")


def converted_weights(theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Our names and layouts. Keys that we do not know pass through, for the loader to refuse."""
    ours = {}
    for key, value in theirs.items():
        if _UNUSED.match(key):
            continue
        for pattern, prefix in _RENAMES.items():
            key = re.sub(f"^{pattern}", prefix, key)
        key, value = key.replace("self_attn.in_proj_", "in_proj.").replace("self_attn.", ""), value.float()
        if key == "boundary.matching.weight":
            value = value.flatten(2).permute(1, 2, 0).flatten(1)
        elif key == "boundary.reduce.weight":
            value = value.flatten(1)
        elif re.fullmatch(r"boundary\.map_convs\.\d\.weight", key):
            value = value.transpose(2, 3)
        ours[key] = value.contiguous()
    return ours


def _boundary_section(theirs: Mapping[str, Tensor], file: Path) -> dict[str, Any]:
    matching_width, temporal_width, bins = theirs["x_3d_p.0.weight"].shape[:3]
    section = {"kind": "released", "temporal_width": temporal_width, "matching_width": matching_width, "bins": bins}
    section["map_width"] = len(theirs["x_2d_p.0.weight"])
    if (mask := theirs.get("sample_mask")) is not None:
        cells = mask.reshape(len(mask), bins, -1, len(mask))
        if not cells[:, :, 1, 0].any():  # valid as [duration, start], impossible as [start, end]
            raise AbnError(
                f"{file} is JJBOY's BMN, whose map is [start, end]. Its weights do not carry over; retrain it."
            )
        section |= {"window_steps": len(mask), "max_duration_steps": cells.shape[2]}
    return section


def _network_sections(
    theirs: Mapping[str, Tensor], recipe: Recipe, attention: str | None, file: Path
) -> dict[str, Any]:
    width = 4 * theirs["x_1d_b.0.weight"].shape[1]
    sections = merged(
        recipe.model_dump(include={"boundary", "time_axis", "decoding"}), {"boundary": _boundary_section(theirs, file)}
    )
    if recipe.extractor:
        sections["time_axis"].setdefault("step_seconds", 1 / recipe.extractor.sampling.snippets_per_second)
    if "agents_fuser.layers.0.linear1.weight" not in theirs:
        return sections | {"inputs": {"environment": width}}
    if attention is None:
        raise UsageError(f"{file} does not record its attention. Pass --attention soft (ABN) or adaptive (AOE-Net).")
    linears = {"environment": "env_linear.weight", "agents": "agent_linear.weight", "objects": "obj_linear.weight"}
    inputs = {name: theirs[key].shape[1] for name, key in linears.items() if key in theirs}
    fusion = (recipe.fusion or {}) | {
        "objects": "objects" in inputs,
        "attention": attention,
        "projected_width": width if inputs else None,
        "feedforward_width": len(theirs["agents_fuser.layers.0.linear1.weight"]),
    }
    return sections | {"inputs": {"environment": width, "agents": width} | inputs, "fusion": fusion}


def import_checkpoint(
    file: Path, output: Path, preset: str | None, attention: str | None, with_extractor: bool
) -> None:
    refuse_existing_model(output)
    saved = read_weights_file(file)
    saved = saved.get("state_dict", saved) if isinstance(saved, dict) else None
    if not isinstance(saved, dict) or not all(isinstance(value, Tensor) for value in saved.values()):
        raise AbnError(f"{file} holds no state_dict of tensors. Give the checkpoint that training saved.")
    theirs = {re.sub(r"^(module\.)?(event_detector\.)?", "", key): value for key, value in saved.items()}
    if preset is None:
        model = "aoe" if "obj_linear.weight" in theirs else "abn" if any("fuser" in key for key in theirs) else None
        preset = f"{model}-activitynet" if model else "bmn"
    recipe = load_recipe(preset)
    try:
        sections, weights = _network_sections(theirs, recipe, attention, file), converted_weights(theirs)
    except (KeyError, IndexError, ValueError, RuntimeError) as error:
        raise AbnError(f"{file} is not a BMN, ABN or AOE-Net checkpoint: it lacks or misshapes {error}.") from None
    if with_extractor and recipe.extractor is None:
        raise UsageError(f"The preset {preset} has no extractor. Leave out --with-extractor.")
    extractor = recipe.extractor if with_extractor else None
    if sections.get("fusion", {}).get("objects"):
        vocabulary = embed_vocabulary(extractor, recipe.vocabulary) if extractor else None
        sections["fusion"]["vocabulary_words"] = 0 if vocabulary is None else len(vocabulary)
        weights |= {} if vocabulary is None else {"fusion.vocabulary": vocabulary}
    network = Network(NetworkConfig.parse(sections, file))
    load_every_key(network, weights, file)
    save_checkpoint(network, ModelConfig(extractor=extractor, network=network.config), output)
    log.info("Imported %d tensors into %s, with the time axis and decoding of %s.", len(weights), output, preset)
