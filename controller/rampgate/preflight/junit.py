"""Preflight results as JUnit XML. Only what blocks is a failure."""

import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rampgate.preflight.results import CaseResult, detail_lines

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

_ELEMENTS = {"regression": "failure", "pending": "error", "flaky": "skipped", "fail": "skipped"}

_COUNTS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def junit_xml(suite_name: str, results: Sequence[CaseResult]) -> bytes:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=suite_name, tests=str(len(results)))
    for result in results:
        case = SubElement(suite, "testcase", classname=suite_name, name=result.name)
        if tag := _ELEMENTS.get(result.finding):
            pending = result.problem or "the case did not finish"
            message = _clean(pending if result.finding == "pending" else result.summary)
            SubElement(case, tag, message=message).text = _clean("\n".join(detail_lines(result)))
        elif result.candidate.doubts:
            SubElement(case, "system-out").text = _clean("\n".join(detail_lines(result)))
    for tag, count in _COUNTS.items():
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    indent(root)
    document: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return document


def _clean(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)
