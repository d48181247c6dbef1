"""`repairs.json`, which a repair writes and the daemon reads. Add only optional fields."""

from dataclasses import dataclass, field, replace

# The owner of every mark that a repair leaves.
REPAIR = "nodetally repair"
_MOST_KEPT = 200


@dataclass(frozen=True)
class Attempt:
    """One reset of a card, or one reboot for it."""

    # When it began, in RFC 3339.
    time: str
    device: str
    uuid: str | None = None
    serial: str | None = None
    # The card's reasons that called for it.
    codes: tuple[str, ...] = ()
    by: str | None = None
    is_reboot: bool = False
    # `repaired`, `failed`, `interrupted`, `reboot_requested`, or `blocked`, which has changed
    # nothing. It is empty while the attempt is under way.
    outcome: str = ""
    message: str = ""
    # When it ended; None if its process was killed.
    ended: str | None = None

    @property
    def card(self) -> str:
        """The name under which its card is counted, in whichever slot."""
        return self.uuid or self.device


@dataclass(frozen=True)
class Repairs:
    """The latest attempts, oldest first."""

    attempts: tuple[Attempt, ...] = ()
    # The counts of all attempts, also of those that are no longer kept: by card, then by outcome.
    totals: dict[str, dict[str, int]] = field(default_factory=dict)
    # The ids of the cards whose persistence mode a repair has turned off, and has yet to turn on.
    persistence_due: tuple[str, ...] = ()

    @property
    def unfinished(self) -> Attempt | None:
        """The attempt that is under way, or whose process was killed."""
        return next((attempt for attempt in self.attempts[-1:] if not attempt.outcome), None)

    def with_attempt(self, attempt: Attempt) -> "Repairs":
        """The attempt takes the place of an unfinished one, which is its earlier form."""
        kept = [earlier for earlier in self.attempts if earlier.outcome]
        if len(kept) >= _MOST_KEPT:
            # A card that is blocked all day must not push out the tries that count.
            kept.remove(next((a for a in kept[:-1] if a.outcome == "blocked"), kept[0]))
        totals = dict(self.totals)
        if attempt.outcome:
            own = totals[attempt.card] = dict(totals.get(attempt.card, {}))
            own[attempt.outcome] = own.get(attempt.outcome, 0) + 1
        return replace(self, attempts=(*kept, attempt), totals=totals)

    def with_no_repair_running(self) -> "Repairs":
        """An attempt that is still unfinished was interrupted."""
        if (attempt := self.unfinished) is None:
            return self
        if attempt.is_reboot:
            # A reboot ends the repair that has asked for it.
            return self.with_attempt(replace(attempt, outcome="reboot_requested"))
        return self.with_attempt(
            replace(attempt, outcome="interrupted", message="The repair was killed")
        )
