"""A token bucket: what keeps one job's pods from turning their reports into a flood of requests."""


class TokenBucket:
    def __init__(self, burst: int, refill_seconds: float) -> None:
        self.refill_seconds = refill_seconds
        self._burst = burst
        self._left = float(burst)
        self._counted_at = 0.0

    def spend(self, now: float) -> bool:
        self._left = min(self._burst, self._left + max(0, now - self._counted_at) / self.refill_seconds)
        self._counted_at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True
