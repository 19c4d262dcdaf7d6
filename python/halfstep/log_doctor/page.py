"""Findings as one self-contained HTML page, with no script."""

import html

from halfstep.log_doctor import report
from halfstep.log_doctor.advice import MEANINGS
from halfstep.log_doctor.findings import Findings
from halfstep.log_doctor.plot import plot
from halfstep.log_doctor.record import Record

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --ink: #1c2128; --soft: #59636e; --line: #dde1e6; --paper: #fff;
  --series: #0b62c4; --skip: #b45f00; --bad: #c62828; --good: #1a7f37 }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --soft: #9aa4af; --line: #30363d;
  --paper: #0d1117; --series: #58a6ff; --skip: #e3a008; --bad: #ff7b72; --good: #56d364 } }
body { font: 16px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 900px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin: 0; color: var(--bad) } h1.healthy { color: var(--good) }
h1.unclear { color: var(--skip) }
h2 { font-size: 1.05rem; margin: 1.4rem 0 .3rem } .soft { color: var(--soft); margin: .2rem 0 }
table { border-collapse: collapse; font: 13px/1.5 ui-monospace, monospace; width: 100% }
th, td { border-top: 1px solid var(--line); padding: .3rem .6rem; vertical-align: top }
th { color: var(--soft); font-weight: normal; text-align: right; white-space: nowrap; width: 1% }
figure { margin: 0; overflow-x: auto } svg { display: block; min-width: 640px }
text { font-size: 12px; fill: var(--soft) } path { fill: none; stroke-width: 1.6 }
.grid { stroke: var(--line); stroke-width: 1 } .axis { stroke: var(--soft); stroke-width: 1 }
.series, .dots { stroke: var(--series); stroke-linejoin: round }
.dots { stroke-width: 5; stroke-linecap: round }
.skip { stroke: var(--skip); color: var(--skip) }
.nan, .onset { stroke: var(--bad); color: var(--bad) }
.onset { stroke-dasharray: 5 4; stroke-width: 1.2 }
</style>"""
_LEGEND = (
    '<p class="soft">By step. <b class="skip">|</b> skipped &emsp; <b class="nan">&times;</b> NaN '
    'or infinite &emsp; <b class="onset">&#9482;</b> first bad step</p>'
)
_PLOTS = (
    ("Loss", "loss", None),
    ("Gradient norm", "grad_norm", None),
    ("Learning rate", "lr", None),
    ("Loss scale", "loss_scale", 2),
)


def _text(text: str) -> str:
    return html.escape(report.printable(text))


def _positions(series: list[Record]) -> list[float]:
    """Each record's place on the step axis. Those with no step share the gap that they fall in."""
    positions: list[float] = []
    start = 0.0
    waiting = 0
    for record in series:
        step = record.step
        if step is None:
            waiting += 1
            continue
        gap = (step - start) / (waiting + 1) if positions or step <= 1000 else 0.0
        positions += [step - gap * index for index in range(waiting, -1, -1)]
        start, waiting = step, 0
    return positions + [start + index + 1 for index in range(waiting)]


def _plots(findings: Findings) -> list[str]:
    placed = list(zip(_positions(findings.series), findings.series, strict=True))
    first_bad = findings.diagnosis.first_bad_step
    steps = [x for x, _ in placed] + ([] if first_bad is None else [first_bad])
    skips = [x for x, record in placed if record.skipped]
    parts = [_LEGEND]
    for title, field, base in _PLOTS:
        points = [(x, y) for x, record in placed if (y := getattr(record, field)) is not None]
        parts.append(f"<h2>{title}</h2>")
        if points or (field == "loss_scale" and skips):
            figure = plot(title, points, (min(steps), max(steps)), skips, first_bad, base)
            parts.append(f"<figure>{figure}</figure>")
        else:
            parts.append('<p class="soft">Not in this log.</p>')
    return parts


def _list(title: str, items: list[str]) -> str:
    entries = "".join(f"<li>{_text(item)}</li>" for item in items)
    return f"<h2>{title}</h2><ul>{entries}</ul>" if items else ""


def as_page(findings: Findings, name: str) -> str:
    diagnosis = findings.diagnosis
    is_healthy = diagnosis.verdict == "healthy"
    quotes = "".join(
        f"<tr><th>line {quote.line}</th><td>{_text(report.excerpt(quote.text))}</td></tr>"
        for quote in findings.quotes
    )
    return "\n".join(
        [
            _HEAD,
            f"<title>{diagnosis.verdict}: {_text(name)}</title>",
            f'<p class="soft">halfstep doctor &middot; {_text(name)} &middot; {findings.format} '
            f"&middot; {findings.record_count:,} records</p>",
            f'<h1 class="{diagnosis.verdict}">{report.headline(diagnosis)}</h1>',
            f"<p>{MEANINGS[diagnosis.verdict]} {_text(diagnosis.evidence)}</p>",
            f"<table>{quotes}</table>" if quotes else "",
            f'<p class="soft">{report.loss_lines(findings)}</p>',
            _list("Each run", report.runs(findings)),
            _list("What to try", [] if is_healthy else report.advice(findings)),
            *(_plots(findings) if findings.series else []),
            _list("Notes", report.notes(findings)),
            "</html>\n",
        ]
    )
