"""Fails if a test was skipped for want of anything but a GPU or the real footage.

Usage: python .ci/check_skips.py JUNIT.xml
"""

import sys
from xml.etree import ElementTree

ALLOWED_REASONS = ("no GPU", "../shared")


def find_invalid_skips(report_path: str) -> list[str]:
    return [
        f"{case.get('classname')}.{case.get('name')} was skipped: {skip.get('message')}"
        for case in ElementTree.parse(report_path).iter("testcase")
        for skip in case.iter("skipped")
        if not any(reason in skip.get("message", "") for reason in ALLOWED_REASONS)
    ]


if __name__ == "__main__":
    sys.exit("\n".join(find_invalid_skips(sys.argv[1])) or None)
