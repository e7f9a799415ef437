"""ELAN's `.eaf`: the annotations that have times of their own, in every tier or in one."""

from pathlib import PurePosixPath
from urllib.parse import unquote
from xml.etree import ElementTree

from abn_core.errors import AnnotationError, UsageError, name_some
from abn_core.formats.annotations.records import Videos, VideoTruth
from abn_core.formats.annotations.source import AnnotationFile
from abn_core.formats.words import tidy
from abn_core.support.console import log

NAME_PROPERTY = "abn-serve video"  # the key that `infer` gave the video, which may be more than its file's name


def _video(root: ElementTree.Element, file: AnnotationFile) -> tuple[str, float]:
    """Its name, and the second in it at which the annotations' clock starts."""
    media = sorted(root.iter("MEDIA_DESCRIPTOR"), key=lambda each: each.get("MIME_TYPE", "").startswith("audio"))
    if not media:
        return file.path.stem, 0.0
    name = root.findtext(f"HEADER/PROPERTY[@NAME='{NAME_PROPERTY}']")
    path = PurePosixPath(unquote(media[0].get("MEDIA_URL", "")).replace("\\", "/"))
    return name or path.stem or file.path.stem, int(media[0].get("TIME_ORIGIN", 0)) / 1000


def read(file: AnnotationFile) -> Videos:
    try:
        root = ElementTree.fromstring(file.text.lstrip())
        name, origin_seconds = _video(root, file)
        slots = {each.get("TIME_SLOT_ID"): each.get("TIME_VALUE") for each in root.iter("TIME_SLOT")}
        seconds = {key: origin_seconds + int(value) / 1000 for key, value in slots.items() if value}
    except (ElementTree.ParseError, ValueError) as error:
        raise AnnotationError(f"{file.path} is not an ELAN file, or is cut short: {error}.") from None
    if root.tag != "ANNOTATION_DOCUMENT":
        raise AnnotationError(f"{file.path} is not an ELAN file: it holds <{root.tag}>.")
    tiers = {tier.get("TIER_ID", ""): list(tier.iter("ALIGNABLE_ANNOTATION")) for tier in root.iter("TIER")}
    if (wanted := file.asked.get("tier")) and wanted not in tiers:
        raise UsageError(f"{file.path} has no tier {wanted!r}. It has {name_some(list(tiers), 12)}.")
    truth, read_tiers = VideoTruth(str(file.path)), {}
    for tier in [wanted] if wanted else tiers:
        for each in tiers[tier]:
            start, end = seconds.get(each.get("TIME_SLOT_REF1")), seconds.get(each.get("TIME_SLOT_REF2"))
            if start is not None and end is not None:
                # Some people name the action in the annotation, and others give each action a tier.
                read_tiers[tier] = label = tidy(each.findtext("ANNOTATION_VALUE") or "") or tidy(tier)
                truth.add(start, end, label, f"{file.path}, annotation {each.get('ANNOTATION_ID')}")
    if len(read_tiers) > 1 and not all(tier.startswith(label) for tier, label in read_tiers.items()):
        log.info('%s: reading the tiers %s; --columns "tier=NAME" reads one.', file.path, name_some(list(read_tiers)))
    return {name: truth}
