import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

from inspan.core.settings import Settings
from inspan.front.requests.pictures import PictureLoader


def test_an_image_is_decoded_once_for_each_api_key():
    prepare = Mock(return_value=SimpleNamespace(tokens=1, tiles=[]))
    model = SimpleNamespace(images=SimpleNamespace(prepare=prepare))

    async def send():
        loader = PictureLoader(Settings(model=""))
        for owner in (1, 2, 1, 2):
            await loader.load(model, 100, [[{"image": b"cat"}]], owner)

    asyncio.run(send())
    assert prepare.call_count == 2
