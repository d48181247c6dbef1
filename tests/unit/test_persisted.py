"""Stopping while a write is under way."""

import asyncio
import contextlib
import gc

import pytest

from nodetally.api import Event
from nodetally.facts.stored import History
from nodetally.state.persisted import Persisted


@pytest.mark.parametrize("turns", range(1, 5))
def test_a_stop_during_a_failing_write_leaves_asyncio_nothing_to_log(tmp_path, turns):
    (tmp_path / "state").write_text("a file is in the way")
    complaints = []

    async def stop_early():
        asyncio.get_running_loop().set_exception_handler(lambda _, what: complaints.append(what))
        file = Persisted(tmp_path / "state/events.json", History(), owner=True)
        file.update(History((Event("", "probe", "nvidia", "ok", ""),)))
        keeping = asyncio.create_task(file.keep_written(60, 60, lambda: None))
        for _ in range(turns):
            await asyncio.sleep(0)
        keeping.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await keeping
        await file.close()

    asyncio.run(stop_early())
    gc.collect()

    assert complaints == []
