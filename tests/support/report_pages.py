"""Parsers for the HTML, CSV and text output of `report`."""

import base64
import csv
import html
import re
from xml.etree import ElementTree


def extract_plot_texts(page_path):
    """Return the texts of each SVG plot, keyed by caption. Raises if a plot is not well-formed XML."""
    plot_texts = {}
    for caption, encoded_svg in re.findall(r'<img alt="([^"]*)"[^>]*base64,([^"]*)"', page_path.read_text()):
        texts = ElementTree.fromstring(base64.b64decode(encoded_svg)).iter("{http://www.w3.org/2000/svg}text")
        plot_texts[html.unescape(caption)] = ["".join(text.itertext()) for text in texts]
    return plot_texts


def find_plot_texts(plot_texts, caption_prefix):
    return next(texts for caption, texts in plot_texts.items() if caption.startswith(caption_prefix))


def read_csv_rows(path):
    with open(path, newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def parse_section_table(report_text, title):
    """Return the first table of section `title` as {row name: {heading: cell}}. Cells must be right-aligned."""
    header, *lines = report_text.split(f"{title}\n{'-' * len(title)}\n")[1].split("\n\n")[0].splitlines()
    column_ends = {match[0]: match.end() for match in re.finditer(r"\S+(?: \S+)*", header)}
    cells = [{match.end(): match[0] for match in re.finditer(r"\S+(?: \S+)*", line)} for line in lines]
    return {
        next(iter(row.values())): {name: row[end] for name, end in column_ends.items() if end in row} for row in cells
    }
