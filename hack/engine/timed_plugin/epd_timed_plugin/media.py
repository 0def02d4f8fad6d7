"""Makes the API server wait for the time that a CPU would take to prepare each image, in place of decoding it."""

import asyncio
import io
from typing import Any

from PIL import Image
from vllm.multimodal.media.base import MediaWithBytes
from vllm.multimodal.media.connector import MediaConnector
from vllm.multimodal.media.image import ImageMediaIO

from epd_timed_plugin.settings import HARDWARE, PROCESSED_SIDE, SECONDS, SIDE


def _load_small(_: ImageMediaIO, data: bytes) -> MediaWithBytes[Image.Image]:
    width, height = (pixels // SIDE * PROCESSED_SIDE for pixels in Image.open(io.BytesIO(data)).size)
    return MediaWithBytes(Image.new("RGB", (max(PROCESSED_SIDE, width), max(PROCESSED_SIDE, height))), data)


def install() -> None:
    fetch, threads = MediaConnector.fetch_image_async, asyncio.Semaphore(HARDWARE.media_threads)

    async def fetch_and_wait(*args: Any, **kwargs: Any) -> Any:
        image = await fetch(*args, **kwargs)
        async with threads:
            await asyncio.sleep(image.width * image.height / PROCESSED_SIDE**2 * HARDWARE.media_time * SECONDS)
        return image

    ImageMediaIO.load_bytes = _load_small
    MediaConnector.fetch_image_async = fetch_and_wait
