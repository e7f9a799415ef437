"""One video's segments as an ELAN file."""

import mimetypes
import re
from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from abn_client.findings import Proposal
from abn_client.outputs.listing import Listing, in_lanes, label_or_default, xml_text
from abn_core.formats.annotations.elan import NAME_PROPERTY

EAF_KIND = re.compile(rb'(?s)<\?xml .*<ANNOTATION_DOCUMENT [^>]*AUTHOR="abn-serve"')
_DOCUMENT = {
    "AUTHOR": "abn-serve",
    "DATE": "1970-01-01T00:00:00Z",  # required; fixed, so that the same result is the same file
    "FORMAT": "3.0",
    "VERSION": "3.0",
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
}
_TIER_TYPE = "action"


def _tiers(listing: Listing) -> dict[str, list[Proposal]]:
    """One a class, and more where its segments overlap, which those of one tier may not."""
    by_label: dict[str, list[Proposal]] = {xml_text(name): [] for name in listing.result.class_thresholds if name}
    for each in listing.proposals:
        by_label.setdefault(xml_text(label_or_default(each)), []).append(each)
    tiers = defaultdict(list, {label: list[Proposal]() for label in by_label or [_TIER_TYPE]})
    for label, proposals in by_label.items():
        for each, lane in in_lanes(proposals):
            tiers[f"{label} (overlap {lane})" if lane else label].append(each)
    return tiers


def render_eaf(listings: list[Listing]) -> str:
    (listing,), root = listings, Element("ANNOTATION_DOCUMENT", _DOCUMENT)
    header, path = SubElement(root, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds"), listing.result.path.absolute()
    SubElement(
        header, "MEDIA_DESCRIPTOR", MEDIA_URL=path.as_uri(), MIME_TYPE=mimetypes.guess_type(path)[0] or "video/*"
    )
    SubElement(header, "PROPERTY", NAME=NAME_PROPERTY).text = xml_text(listing.key)
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(len(listing.proposals))
    order, number = SubElement(root, "TIME_ORDER"), 0
    for name, proposals in _tiers(listing).items():
        tier = SubElement(root, "TIER", LINGUISTIC_TYPE_REF=_TIER_TYPE, TIER_ID=name)
        for each in proposals:
            number += 1
            slots = {"TIME_SLOT_REF1": f"ts{2 * number - 1}", "TIME_SLOT_REF2": f"ts{2 * number}"}
            for slot, seconds in zip(slots.values(), (each.start_seconds, each.end_seconds), strict=True):
                SubElement(order, "TIME_SLOT", TIME_SLOT_ID=slot, TIME_VALUE=str(round(1000 * seconds)))
            aligned = SubElement(
                SubElement(tier, "ANNOTATION"), "ALIGNABLE_ANNOTATION", slots, ANNOTATION_ID=f"a{number}"
            )
            SubElement(aligned, "ANNOTATION_VALUE").text = xml_text(label_or_default(each))
    order[:] = sorted(order, key=lambda slot: int(slot.attrib["TIME_VALUE"]))
    SubElement(
        root, "LINGUISTIC_TYPE", GRAPHIC_REFERENCES="false", LINGUISTIC_TYPE_ID=_TIER_TYPE, TIME_ALIGNABLE="true"
    )
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}\n'
