"""Nesterov momentum with adaptive restart after each failed step (O'Donoghue and Candes 2015)."""


class Momentum:
    """The momentum schedule k / (k + 3), where k counts consecutive successful steps."""

    def __init__(self, delay_steps: int = 0) -> None:
        """Exclude the first `delay_steps` successful steps after each restart from the count."""
        self._delay_steps = delay_steps
        self._success_count = 0

    def record_step(self, has_improved: bool) -> None:
        """Count a successful step if `has_improved`, and otherwise restart the schedule."""
        self._success_count = self._success_count + 1 if has_improved else 0

    @property
    def factor(self) -> float:
        """The multiple of the previous step to extrapolate by, in [0, 1)."""
        step_count = max(self._success_count - self._delay_steps, 0)
        return step_count / (step_count + 3)
