"""Throughput by batch size, drawn in the terminal and as SVG."""

from collections.abc import Iterator
from xml.sax.saxutils import escape

from ferryq.cli.terminal import plain
from ferryq.cli.tuning.trials import Result

BAR = 40
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 400, 80, 580, 50, 340
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def bars(results: list[Result], chosen: Result) -> Iterator[str]:
    best = max(result.per_second for result in results)
    for concurrency, series in _by_concurrency(results).items():
        yield f"Messages a second by batch size, with concurrency {concurrency}:"
        for result in series:
            bar = "#" * round(BAR * result.per_second / best)
            mark = "  <- recommended" if result is chosen else ""
            yield f"{result.batch:>7,} |{bar} {result.per_second:,.0f}{mark}"


def svg(results: list[Result], chosen: Result, queue: str) -> str:
    sizes = sorted({result.batch for result in results})
    best = max(result.per_second for result in results)

    def x(batch: int) -> int:
        return round(LEFT + (RIGHT - LEFT) * (sizes.index(batch) + 0.5) / len(sizes))

    def y(rate: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * rate / best)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(LEFT, TOP - 25, f"{queue}: messages a second; the ring is recommended", "start"),
        _text((LEFT + RIGHT) // 2, BOTTOM + 45, "batch", "middle"),
        *(_text(x(size), BOTTOM + 20, f"{size:,}", "middle") for size in sizes),
    ]
    for rate in (best * quarter / 4 for quarter in range(5)):
        parts.append(f'<path d="M{LEFT} {y(rate)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 8, y(rate) + 4, f"{rate:,.0f}", "end"))
    for place, (concurrency, series) in enumerate(_by_concurrency(results).items()):
        colour = COLOURS[place % len(COLOURS)]
        points = [(x(result.batch), y(result.per_second)) for result in series]
        path = " ".join(f"{across},{down}" for across, down in points)
        parts += [
            f'<g fill="{colour}">',
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>',
            *(f'<circle cx="{across}" cy="{down}" r="3"/>' for across, down in points),
            _text(RIGHT + 15, TOP + 20 * place + 4, f"concurrency {concurrency}", "start"),
            "</g>",
        ]
    centre = f'cx="{x(chosen.batch)}" cy="{y(chosen.per_second)}"'
    return "\n".join([*parts, f'<circle {centre} r="9" fill="none" stroke="black"/>', "</svg>\n"])


def _text(x: int, y: int, words: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(plain(words))}</text>'


def _by_concurrency(results: list[Result]) -> dict[int, list[Result]]:
    levels = sorted({result.concurrency for result in results})
    return {level: [each for each in results if each.concurrency == level] for level in levels}
