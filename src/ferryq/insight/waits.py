"""Percentiles from the workers' histograms of waits."""

from ferryq.storage.history import WAIT_EDGES


def percentile(histogram: dict[int, int], share: float) -> float | None:
    """Interpolated within a bucket, which is a quarter wider than the one before it."""
    rank = share * sum(histogram.values())
    for bucket, count in sorted(histogram.items()):
        if rank <= count:
            lower = WAIT_EDGES[bucket - 1] if bucket else 0.0
            return lower + (WAIT_EDGES[bucket] - lower) * rank / count
        rank -= count
    return None
