"""Recording in the history the time in which no daemon ran, and so nothing was seen."""

from datetime import datetime

from nodetally.api import Event
from nodetally.engine.engine import Engine
from nodetally.state.claim import Claim
from nodetally.system.threads import in_thread
from nodetally.times import epoch_timestamp, spoken

# The downtime of a daemon that is killed is overstated by up to one heartbeat.
_HEARTBEAT_SECONDS = 60
# A restart within this many intervals is not recorded, as it hides no more than a slow poll would.
_SHORT_INTERVALS = 2


async def keep_time(claim: Claim, engine: Engine) -> None:
    """Record how long the daemon was down, and then keep a heartbeat for the next daemon."""
    await engine.store.first_node()
    ended, claim.last_alive, host = claim.last_alive, None, engine.host
    if ended and engine.history_ends:
        # A daemon that was killed may have had events since its last heartbeat.
        ended = max(ended, datetime.fromisoformat(engine.history_ends).timestamp())
    seconds = engine.clock.wall().timestamp() - ended if ended else 0
    if ended and host and seconds > _SHORT_INTERVALS * engine.settings.interval:
        message = f"The daemon was not running for {spoken(seconds)}, and saw nothing of that time"
        time = epoch_timestamp(ended)
        engine.record(Event(time, "daemon", host.name, "down", message, seconds=round(seconds, 1)))
    while True:
        await engine.clock.sleep(_HEARTBEAT_SECONDS)
        await in_thread(claim.touch)
