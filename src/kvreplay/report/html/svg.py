"""A chart as SVG that can stand in a page beside others."""

import re
from xml.etree import ElementTree

from markupsafe import Markup

from kvreplay.report.charts import to_svg
from kvreplay.report.html.parts import Figure
from kvreplay.report.html.plots import text

_LONG_FRACTION = re.compile(r"(\.\d\d)\d+(?![\de])")


def inline_svg(figure: Figure) -> Markup:
    """It scales with its column, and a mark that has a description shows it on hover."""
    root = ElementTree.fromstring(to_svg(figure.chart))
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]
        description = element.attrib.pop("aria-label", None)
        is_mark = element.attrib.pop("role", None) == "graphics-symbol" and element.tag == "path"
        element.attrib.pop("aria-roledescription", None)
        if description and is_mark:
            ElementTree.SubElement(element, "title").text = description
        for name in ("d", "transform"):  # a hundredth of a pixel is fine enough
            if name in element.attrib:
                element.set(name, _LONG_FRACTION.sub(r"\1", element.attrib[name]))
    root.attrib = {
        "viewBox": root.attrib["viewBox"],
        "role": "img",
        "aria-label": text(figure.title),
    }
    return Markup(ElementTree.tostring(root, encoding="unicode"))
