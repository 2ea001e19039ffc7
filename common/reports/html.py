"""The pieces of a self-contained page. Every text that is passed in stays text."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from common.data.images import encode_image
from common.files import write_atomically

Picture = tuple[np.ndarray, str]  # with its caption
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1120px; margin: 1.5em auto; padding: 0 1em; color: #222 }
h1, p, li, figcaption { overflow-wrap: anywhere } p { margin: .3em 0 } img { max-width: 100% }
h1 { font-size: 17px; color: #555; margin: 0 0 .4em } h3 { margin: .8em 0 0 } ul, ol { margin: .3em 0 }
table { border-collapse: collapse; margin: 1em 0 } td, th { padding: .2em .9em; border-bottom: 1px solid #ddd }
td + td, th + th { text-align: right } th { text-align: left }
.gallery { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(250px, 1fr)) }
figure { margin: 0 } figcaption { font-size: 13px; color: #555 } .gallery img { width: 100% }
pre { background: #f3f3f3; margin: .2em 0; padding: .2em .5em; overflow-x: auto; font-size: 12px; user-select: all }
.note { background: #fff3cd; padding: .5em 1em }
.beside { display: flex; flex-wrap: wrap; gap: 1em; align-items: start } .beside > div { flex: 1 1 420px; min-width: 0 }
.good, .unsure, .poor { font-size: 22px; font-weight: 600; padding: .5em .8em; border-left: 8px solid }
.good { background: #e3f4e5; border-color: #2e7d32 } .unsure { background: #e7f0fa; border-color: #1c63b0 }
.poor { background: #fde8e6; border-color: #c62828 }
"""


def write_page(path: Path, title: str, parts: Iterable[str]) -> None:
    head = f"<meta charset=utf-8><meta name=viewport content='width=device-width'><title>{escape(title)}</title>"
    start = f"<!doctype html><html lang=en>{head}<style>{STYLE}</style>"
    write_atomically(path, "\n".join([start, element("h1", title), *parts, "</html>"]))


def element(tag: str, text: str, style: str = "") -> str:
    return f"<{tag}{f' class={style}' if style else ''}>{escape(text)}</{tag}>"


def listing(items: Iterable[str]) -> str:
    return f"<ul>{''.join(element('li', item) for item in items)}</ul>"


def steps(items: Iterable[tuple[str, str]]) -> str:
    """Each a text, and perhaps a command."""
    lines = (f"<li>{escape(text)}{element('pre', command) if command else ''}</li>" for text, command in items)
    return f"<ol>{''.join(lines)}</ol>"


def table(rows: Sequence[Sequence[Any]]) -> str:
    tags = ["th"] + ["td"] * len(rows)
    lines = ("".join(element(tag, str(cell)) for cell in row) for tag, row in zip(tags, rows))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def image(content: bytes, kind: str, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'


def gallery(heading: str, pictures: Iterable[Picture]) -> str:
    """Nothing, if there are no pictures."""
    figures = "".join(
        f"<figure>{image(encode_image(picture, '.jpg'), 'jpeg', caption)}{element('figcaption', caption)}</figure>"
        for picture, caption in pictures
    )
    return f"{element('h2', heading)}<div class=gallery>{figures}</div>" if figures else ""
