"""Tables for a paper, in Markdown and in LaTeX. Users' names stay text in both."""

import re
from collections.abc import Mapping, Sequence

import tabulate
from pylatexenc import latexencode

# A row's cells by title. A cell's second line is its interval, and a third is a remark.
Rows = Sequence[Mapping[str, str]]

# In LaTeX's default font these would print as other characters, or be read as part of a `\\`.
_IN_TEXT = {"|": r"\textbar{}", '"': r"\texttt{\char34}", "[": "{[}", "*": "{*}", "`": r"\`{}"}
_ENCODER = latexencode.UnicodeToLatexEncoder(
    conversion_rules=[
        latexencode.UnicodeToLatexConversionRule(
            latexencode.RULE_DICT, {ord(character): text for character, text in _IN_TEXT.items()}
        ),
        "defaults",
    ],
    unknown_char_warning=False,
)


def latex_text(text: str) -> str:
    """Escapes text for LaTeX, on one line. Characters that it has no command for are kept."""
    return _ENCODER.unicode_to_latex(" ".join(text.split())).replace("--", "-{}-")


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def _latex_number(cell: str) -> str:
    estimate, *rest = (line.replace("-", "$-$") for line in cell.split("\n"))
    return " ".join(
        ["---" if estimate == "$-$" else estimate, *(rf"{{\scriptsize {x}}}" for x in rest)]
    )


def markdown(rows: Rows) -> str:
    """Formats rows whose first cell is a name, and whose others are numbers."""
    cells = [
        [_markdown_text(name), *(x.replace("\n", " ") for x in numbers)]
        for name, *numbers in (row.values() for row in rows)
    ]
    titles, align = [*map(_markdown_text, rows[0])], ["left"] + ["right"] * (len(rows[0]) - 1)
    return tabulate.tabulate(cells, titles, "pipe", disable_numparse=True, colalign=align) + "\n"


def latex(rows: Rows, has_total: bool) -> str:
    """As `markdown`, as a `tabular` for booktabs. A last row that is a total is set apart."""
    header = " & ".join(map(latex_text, rows[0]))
    body = [
        " & ".join([latex_text(name), *map(_latex_number, numbers)]) + r" \\"
        for name, *numbers in (row.values() for row in rows)
    ]
    if has_total:
        body.insert(-1, r"\midrule")
    lines = [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\toprule", header + r" \\"]
    return "\n".join([*lines, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])
