"""Videos and images for tests, written with PyAV."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

TICK = Fraction(1, 600)


def write_video(
    path, frames, fps=30, codec="libx264", pixels="yuv420p", times=None, turn=0, **options
):
    """`options` go to the container. `times` are in seconds, for an uneven rate."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(Path(path).absolute()), "w", options=options) as file:
        quality = {"crf": "10"} if codec.startswith("lib") else {}
        speed = {"deadline": "realtime"} if codec.startswith("libvpx") else {}
        stream = file.add_stream(codec, rate=fps, options={"g": "25", **quality, **speed})
        stream.codec_context.height, stream.codec_context.width, _ = frames[0].shape
        stream.codec_context.pix_fmt = pixels
        if times is not None:
            stream.codec_context.time_base = TICK
        if turn:
            stream.set_display_rotation(turn)
        for i, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            if times is not None:
                frame.pts, frame.time_base = round(times[i] / TICK), TICK
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return Path(path)


def write_images(folder, frames, name="frame{}.png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(frames, 1):
        Image.fromarray(picture).save(Path(folder, name.format(number)))
    return Path(folder)


def noise(count, seed=0, size=(16, 16)):
    return np.random.default_rng(seed).integers(0, 256, (count, *size, 3), dtype=np.uint8)


def clock_face(time, height=64, width=48):
    """A frame that tells its own time in 60ths of a second: ten stripes, the lowest bit at the top.

    Stripes survive compression, any pixel format and a mirror, but not being turned.
    """
    bits = round(time * 60) >> np.arange(10) & 1
    column = (255 * bits[np.arange(height) * 10 // height]).astype(np.uint8)
    return np.broadcast_to(column[:, None, None], (height, width, 3))


def read_clock(frame):
    frame = np.asarray(frame, dtype=float)
    middles = ((np.arange(10) + 0.5) * len(frame) / 10).astype(int)
    return (frame[middles].mean(axis=(1, 2)) > 127) @ (1 << np.arange(10)) / 60


def write_clock(path, seconds=5.0, fps=30, **options):
    return write_video(
        path, [clock_face(i / fps) for i in range(round(seconds * fps))], fps, **options
    )
