"""Pre-annotations for Label Studio's timeline, and the labelling config that shows them."""

import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from abn_client.findings import Findings, Proposal
from abn_client.outputs.listing import Listing, label_or_default, xml_text
from abn_core.errors import UsageError
from abn_core.formats.annotations.label_studio import NAME_KEY, RATE_KEY
from abn_core.support.atomic import write_text
from abn_core.support.console import log
from abn_core.support.digests import digest

TASKS_KIND = re.compile(rb'\[\n\{"meta": \{"generator": "abn-serve"')
_CONTROL, _OBJECT = "videoLabels", "video"
_CONFIG_MARK = "<!-- abn-serve {} -->\n"  # with a digest of the rest, which shows whether it was edited


def _certainty(result: Findings) -> float:
    """How sure the model is, either way, of the segment that it is least sure of."""
    return min((max(each.score, 1 - each.score) for each in result.highlights(min_score=0)), default=1.0)


def _region(number: int, proposal: Proposal, frames_per_second: float) -> dict[str, Any]:
    first = round(proposal.start_seconds * frames_per_second) + 1
    frames = {"start": first, "end": max(first, round(proposal.end_seconds * frames_per_second))}
    value = {"ranges": [frames], "timelinelabels": [xml_text(label_or_default(proposal))]}
    names = {"id": f"event{number}", "from_name": _CONTROL, "to_name": _OBJECT, "type": "timelinelabels"}
    return names | {"value": value, "score": round(proposal.score, 4)}


def _task(listing: Listing) -> dict[str, Any]:
    result, path = listing.result, listing.result.path.absolute()
    if not (rate := result.frames_per_second):
        raise UsageError(f"Label Studio counts frames, and the rate of {listing.key} is not known. Give it the video.")
    served = path.relative_to(Path.cwd() if path.is_relative_to(Path.cwd()) else path.anchor)
    address = f"/data/local-files/?d={quote(served.as_posix(), errors='surrogateescape')}"
    regions = [_region(number, each, rate) for number, each in enumerate(listing.proposals, start=1)]
    return {
        "meta": {"generator": "abn-serve"},
        "data": {_OBJECT: address, NAME_KEY: listing.key, RATE_KEY: rate},
        "predictions": [
            {"model_version": result.fingerprint, "score": round(_certainty(result), 4), "result": regions}
        ],
    }


def render_tasks(listings: list[Listing]) -> str:
    """The least certain first, as correcting those teaches most."""
    tasks = sorted(map(_task, listings), key=lambda task: task["predictions"][0]["score"])
    return "[\n" + ",\n".join(map(json.dumps, tasks)) + "\n]\n"


def labelling_config(listings: list[Listing]) -> str:
    labels = {label_or_default(each) for listing in listings for each in listing.proposals}
    labels |= {name for listing in listings for name in listing.result.class_thresholds if name}
    view = ElementTree.Element("View")
    control = ElementTree.SubElement(view, "TimelineLabels", name=_CONTROL, toName=_OBJECT)
    for label in sorted(set(map(xml_text, labels))) or ["action"]:
        ElementTree.SubElement(control, "Label", value=label)
    ElementTree.SubElement(view, "Video", name=_OBJECT, value=f"${_OBJECT}", frameRate=f"${RATE_KEY}")
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"


def save_labelling_config(listings: list[Listing], tasks: Path | None) -> None:
    """Beside the tasks, unless someone has edited the one that is there."""
    config = labelling_config(listings)
    if tasks is None:
        log.info("The labelling config is: %s", " ".join(config.split()))
        return
    path = tasks.with_name(f"{tasks.stem}.config.xml")
    body, _, mark = path.read_text("utf-8", "replace").partition("</View>\n") if path.exists() else ("", "", "")
    if path.exists() and mark != _CONFIG_MARK.format(digest(f"{body}</View>\n")):
        log.warning("%s was edited, so it is left as it is. Check that it lists every label.", path)
        return
    write_text(path, config + _CONFIG_MARK.format(digest(config)))
