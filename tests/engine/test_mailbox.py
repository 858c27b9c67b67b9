import asyncio

import pytest

from dunnock.engine.mailbox import Mailbox


def test_one_wake_up_serves_every_reader_of_a_step(monkeypatch):
    async def main():
        loop, wake_ups = asyncio.get_running_loop(), []
        monkeypatch.setattr(loop, "call_soon_threadsafe", wake_ups.append)
        mailboxes = [Mailbox() for _ in range(8)]
        for step in range(2):
            readers = [asyncio.create_task(mailbox.wait()) for mailbox in mailboxes]
            await asyncio.sleep(0)
            for mailbox in mailboxes:
                mailbox.put(step)
            assert len(wake_ups) == 1
            wake_ups.pop()()
            await asyncio.gather(*readers)
            assert [mailbox.take(0) for mailbox in mailboxes] == [step] * 8
        monkeypatch.undo()
        return mailboxes

    for mailbox in asyncio.run(main()):  # each must learn that nobody can hear it any more
        with pytest.raises(RuntimeError, match="closed"):
            mailbox.put(2)
