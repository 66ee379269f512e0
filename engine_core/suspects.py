"""Gives each suspect request steps of its own, so that a router can tell whether it was what killed the engine."""

from collections import deque

from engine_core.request import Request, Status

STEPS_PER_TURN = 4


class Turns:
    """Suspects take their turns in rotation, and all other requests have one together after each."""

    def __init__(self) -> None:
        self.suspects: deque[Request] = deque()
        self.solo: Request | None = None
        """Whose turn it is. None for the others'."""
        self._steps_left = 0

    def is_over(self, newcomer: Request | None) -> bool:
        """A turn has at least one step, but keeps a request of better priority waiting no longer."""
        if self.solo and newcomer and self._steps_left < STEPS_PER_TURN:
            return self._steps_left <= 0 or newcomer.spec.priority < self.solo.spec.priority
        return self._steps_left <= 0

    def spend(self, found_work: bool) -> None:
        self._steps_left = self._steps_left - 1 if found_work else 0

    def advance(self, newcomer: Request | None, num_requests: int) -> None:
        """No step may be in flight: it would be taken for the next turn's."""
        self._steps_left = STEPS_PER_TURN
        if self.solo and num_requests > len(self.suspects):
            self.solo = None
            return
        ready = (suspect for suspect in self.suspects if suspect.status is Status.RUNNING or suspect is newcomer)
        self.solo = next(ready, None)
        if self.solo:
            self.suspects.remove(self.solo)
            self.suspects.append(self.solo)
