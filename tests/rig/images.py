"""Images, videos and sounds to ask about, and a loopback server for them."""

import base64
import http.server
import io
import random
import tempfile
import threading
import wave
from contextlib import contextmanager

from PIL import Image, ImageDraw


def _png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def noise(seed, size=(448, 448)):
    """New to every cache unless the seed is not. It does not compress, so its bytes are easy to trace."""
    return _png(Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3)))


def circle(colour):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((96, 96, 416, 416), fill=colour)
    return _png(image)


def video(seed, frames=8, size=(112, 112), fps=25):
    """An MP4 video of noise, as a data URL."""
    import cv2
    import numpy

    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        writer = cv2.VideoWriter(file.name, cv2.VideoWriter_fourcc(*"mp4v"), fps, size)
        for frame in range(frames):
            writer.write(numpy.asarray(Image.open(io.BytesIO(noise(f"{seed} {frame}", size)))))
        writer.release()
        return "data:video/mp4;base64," + base64.b64encode(file.read()).decode()


def frame_list(seed, frames=4, size=(56, 56)):
    """A video in vLLM's other form: a data URL with a JPEG for each frame."""
    files = [io.BytesIO() for _ in range(frames)]
    for frame, file in enumerate(files):
        Image.open(io.BytesIO(noise(f"{seed} {frame}", size))).save(file, "JPEG")
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(file.getvalue()).decode() for file in files)


def sound(seed):
    """Two seconds of noise, as a data URL."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(random.Random(seed).randbytes(64_000))
    return "data:audio/wav;base64," + base64.b64encode(file.getvalue()).decode()


def data_url(png):
    return "data:image/png;base64," + base64.b64encode(png).decode()


@contextmanager
def served(png):
    """Yields the image's URL, and a list that grows with each download."""
    downloads = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            downloads.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "image/png")
            self.send_header("Content-Length", str(len(png)))
            self.end_headers()
            self.wfile.write(png)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/picture.png", downloads
        finally:
            server.shutdown()
