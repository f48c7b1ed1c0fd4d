"""Rewrites the docs' tables and plots from the results. A table lies between `<!-- NAME -->` and `<!-- end -->`."""

import re

from doc_tables import DOCS, TABLES


def markdown(match: re.Match[str]) -> str:
    header, *rows = TABLES[match[1]]()
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"<!-- {match[1]} -->", *lines, "<!-- end -->"])


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(re.sub(r"<!-- (\w+) -->.*?<!-- end -->", markdown, page.read_text(), flags=re.DOTALL))
