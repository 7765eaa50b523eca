"""MkDocs hooks: fill in the porting table, and make the README the manual's first page."""

import re
from pathlib import Path
from typing import Any

import gradlib

_LIBRARIES = {
    "deepmd": "DeePMD-kit",
    "tensorflow": "TensorFlow",
    "tensor_stream": "tensor_stream",
    "mindspore": "MindSpore",
}


def on_page_markdown(markdown: str, **_: Any) -> str:
    if "<!-- readme -->" in markdown:
        readme = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8")
        return re.sub(r"\[([^]]+)\]\((?!docs/|http)[^)]+\)", r"\1", readme).replace("](docs/", "](")
    return markdown.replace("<!-- catalogue -->", _porting_table()) if "<!-- catalogue -->" in markdown else markdown


def _porting_table() -> str:
    sources = sorted(
        (*name.split(":"), op.name, op.summary) for op in gradlib.catalogue().values() for name in op.covers
    )
    lines = []
    for library, title in _LIBRARIES.items():
        lines += ["", f"## {title}", "", "| there | here | what it does |", "| --- | --- | --- |"]
        lines += [
            f"| `{name}` | [`{op}`][gradlib.{op}] | {summary.replace('|', '&#124;')} |"
            for source, name, op, summary in sources
            if source == library
        ]
    return "\n".join(lines)
