"""Timings as a Markdown table."""

from collections.abc import Sequence
from statistics import median

from vpreid_tasks.bench.job import Method, Timing

_BASELINE_NAMES: dict[Method, str] = {
    "plain_path": "Plain path",
    "plain_loop": "Plain loop",
    "vllm_by_query": "vLLM query by query",
    "vllm_best": "vLLM at its best",
}


def format_table(model: str, timings: Sequence[Timing]) -> str:
    peaks = [timing.peak_flops / 1e9 for timing in timings if timing.peak_flops]
    paths = ", ".join(dict.fromkeys(timing.execution_path for timing in timings if timing.execution_path))
    header = ["Case", "Engine", "Limit (share reached)", *_BASELINE_NAMES.values()]
    rows = [header, ["---"] * len(header)]
    for case in dict.fromkeys(timing.case for timing in timings if timing.method == "engine"):
        engine, limit, *baselines = (
            [timing for timing in timings if (timing.case, timing.method) == (case, method)]
            for method in ("engine", "limit", *_BASELINE_NAMES)
        )
        seconds = _get_median(engine)
        cells = [f"{_format_cell(b)} ({_get_median(b) / seconds:.2f}x)" if b else "not run" for b in baselines]
        limit_cell = f"{_format_cell(limit)} ({_get_median(limit) / seconds:.0%})"
        rows.append([case.label, _format_cell(engine), limit_cell, *cells])
    lines = [
        f"{model}, {paths} path: matmul peak {median(peaks):,.0f} GFLOP/s ({min(peaks):,.0f} to {max(peaks):,.0f})",
        "",
        *(f"| {' | '.join(row)} |" for row in rows),
        "",
        "Median seconds ± half the range of the repeats; ~ is scaled up from a sample; x is the engine's lead.",
    ]
    if host := [timing for timing in timings if timing.method == "host"]:
        lines.append(f"Host time for {host[0].case.label}, without the model's arithmetic: {_format_cell(host)} s.")
    if preprocessing := [timing for timing in timings if timing.method == "preprocessing"]:
        lines.append(f"Loading and preprocessing a crop: {1000 * _get_median(preprocessing):.2f} ms.")
    gaps = {name: _compute_margin_gaps(timings, method) for method, name in _BASELINE_NAMES.items()}
    if described_gaps := [f"{name} {max(values):.3f}" for name, values in gaps.items() if values]:
        lines.append(f"Largest difference from the engine's margins: {', '.join(described_gaps)}.")
    return "\n".join(lines)


def _get_median(repeats: Sequence[Timing]) -> float:
    return median(timing.seconds for timing in repeats)


def _format_cell(repeats: Sequence[Timing]) -> str:
    seconds = [timing.seconds for timing in repeats]
    spread = f" ±{(max(seconds) - min(seconds)) / 2 / median(seconds):.0%}" if len(seconds) > 1 else ""
    return f"{'~' * repeats[0].is_extrapolated}{median(seconds):,.{2 if median(seconds) < 10 else 1}f}{spread}"


def _compute_margin_gaps(timings: Sequence[Timing], baseline: Method) -> list[float]:
    """Each method's last repeat of a case ran on the same pixels."""
    last_margins = {(timing.method, timing.case): timing.margins for timing in timings}
    return [
        abs(actual - expected)
        for (method, case), margins in last_margins.items()
        if method == baseline
        for actual, expected in zip(margins, last_margins["engine", case], strict=False)
    ]
