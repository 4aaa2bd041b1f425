"""A table as Markdown and as LaTeX, with every name kept as text."""

import re
from collections.abc import Sequence

from lookalike.report.tables import TextTable

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
    "[": "{[}",
    "]": "{]}",
} | {character: f"\\{character}" for character in "&%$#_{}"}


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$])", r"\\\1", " ".join(text.split()))


def markdown(table: TextTable) -> str:
    header, *rows = ([markdown_text(text) for text in row] for row in _texts(table))
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    body, notes = "".join(f"| {' | '.join(line)} |\n" for line in lines), markdown_text(" ".join(table.notes))
    return f"**{markdown_text(table.title)}**\n\n{body}" + f"\n{notes}\n" * bool(notes)


def latex(table: TextTable, warnings: Sequence[str] = ()) -> str:
    """It needs the booktabs package. The warnings are inside, so that they go where the table is pasted."""
    header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in _texts(table))
    columns = "l" + "r" * (len(table.header) - 1)
    opening = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex_text(table.title)}}}",
        rf"\begin{{tabular}}{{{columns}}}",
    ]
    notes = [
        rf"\par\smallskip{{\footnotesize\raggedright {_latex_text(text)}\par}}"
        for text in (" ".join(table.notes), *warnings)
        if text
    ]
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*opening, *body, *notes, r"\end{table}", ""])


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))


def _texts(table: TextTable) -> list[list[str]]:
    return [table.header, *([f"{c.value} ({c.detail})" if c.detail else c.value for c in row] for row in table.rows)]
