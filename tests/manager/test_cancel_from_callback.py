import asyncio

from serving import config

from kvflow.testing import ControlledDevice, checked_manager


async def test_a_plain_callback_can_cancel_a_cache_that_must_drain():
    device = ControlledDevice()
    async with checked_manager(config(4, device=device)) as manager:
        cache = await manager.acquire([1, 2, 3])
        device.hold("fence")
        asyncio.get_running_loop().call_soon(cache.cancel)
        await asyncio.sleep(0)
        assert cache.state == "draining"
        device.release()
        await asyncio.wait_for(cache.release_resources(), 5)
