"""Ask a multimodal language model which video of each pair is impossible, as the paper does.

    python -m extras.mllm --url http://localhost:8000/v1 --model NAME --data intphys

Any OpenAI-compatible chat endpoint will do. Its key, if it wants one, comes from OPENAI_API_KEY.
Every frame is sent there. Stop it at will: the same command asks only for what is missing.
"""

import argparse
import base64
import io
import itertools
import math
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from numpy.random import default_rng
from PIL import Image

import surprise
from common import cli, distributed
from common.cli import BadInput, optional
from common.scores import Line
from data import testsets
from data.footage import Protocol, Video

QUESTION = (  # the paper's prompt, word for word, from after the two videos (its section 1.7)
    ". You are seeing a pair of videos, Video 1 and Video 2. They were both generated in a "
    "simulator, so ignore the quality of the videos. Exactly one of the two videos has an event "
    "which breaks the laws of physics. Given how objects behave on Earth, which one is it ? "
    "End your answer with the video name."
)
SKIPS = {
    "intphys": (5, 2),
    "grasp": (10, 10),
    "inflevel": (20, 30),
}  # Table S3: for Qwen, and for Gemini
NAMED = re.compile(r"video[\s_*#]*([12])(?!\d)", re.IGNORECASE)
MOST_FRAMES = 1000  # of one video, in one request


def message(pair: list[Video], protocol: Protocol) -> list[dict[str, Any]]:
    def text(words: str) -> dict[str, Any]:
        return {"type": "text", "text": words}

    return [
        text("Video 1: "),
        *images(pair[0], protocol),
        text(", Video 2: "),
        *images(pair[1], protocol),
        text(QUESTION),
    ]


def images(video: Video, protocol: Protocol) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for _, picture in itertools.islice(video.pictures(protocol), video.limit):
        if len(parts) == MOST_FRAMES:
            raise BadInput(f"{video}: gives over {MOST_FRAMES:,} frames; use a larger --skip")
        Image.fromarray(picture.round().astype("uint8")).save(
            file := io.BytesIO(), "JPEG", quality=95
        )
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


def verdict(choice: Any) -> tuple[str, int | None, float | None]:
    """The answer, the last video that it names, and S4: P("1") / (P("1") + P("2")) at that name."""
    answer = choice.message.content or ""
    names = NAMED.findall(answer)
    if not names:
        return answer, None, None
    chances: dict[str, float] = {}
    said = ""
    for token in getattr(getattr(choice, "logprobs", None), "content", None) or []:
        before, said = len(NAMED.findall(said)), said + token.token
        if len(NAMED.findall(said)) > before:  # this token completes a name
            options = {
                option.token: option.logprob for option in [token, *(token.top_logprobs or [])]
            }
            chances = {
                n: sum(math.exp(p) for t, p in options.items() if t.strip() == n) for n in "12"
            }
    total = sum(chances.values())
    return answer, int(names[-1]), chances["1"] / total if total else None


def judge(
    ask: Callable[[list[Any]], Any], pair: list[Video], protocol: Protocol, seed: int
) -> dict[Video, Line]:
    """The video that the model chooses gets a surprise of 1. If none, the possible one does."""
    order = default_rng([seed, zlib.crc32(os.fsencode(pair[0].label["pair"]))]).permutation(2)
    shown = [pair[i] for i in order]
    answer, chosen, first = verdict(ask(message(shown, protocol)))
    lines = {}
    for number, video in enumerate(shown, 1):
        picked = number == chosen if chosen else video.label["possible"]
        line = {
            "contexts": [0],
            "starts": [0],
            "surprise": [[int(picked)]],
            "shown": number,
            "answer": answer,
        }
        if not chosen:
            line["tags"] = [*video.label.get("tags", []), "refused"]
        if first is not None:
            line["probability"] = first if number == 1 else 1 - first
        lines[video] = line
    return lines


def connect(args: argparse.Namespace) -> Callable[[list[Any]], Any]:
    """A function from a message to the model's reply. The library retries where it may help."""
    openai, key = optional("openai", "mllm"), os.environ.get("OPENAI_API_KEY", "").strip()
    client = openai.OpenAI(
        base_url=args.url, api_key=key or "none", timeout=args.timeout, max_retries=4
    )
    extras = {"logprobs": True, "top_logprobs": 5}

    def ask(content: list[Any]) -> Any:
        request = dict(model=args.model, temperature=0, max_tokens=args.max_tokens)
        try:
            reply = client.chat.completions.create(
                messages=[{"role": "user", "content": content}], **request, **extras
            )
            assert reply.choices[0].message, "the reply holds no message"
            return reply.choices[0]
        except (
            openai.OpenAIError,
            AssertionError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            if extras and getattr(error, "status_code", None) in (400, 403, 422):
                extras.clear()  # some servers refuse to give probabilities
                return ask(content)
            cause = " ".join((str(error).replace(key, "KEY") if key else str(error)).split())[:200]
            raise BadInput(
                f"{args.model}: a request failed ({cause}); run the same command to go on"
            ) from None

    return ask


def main() -> None:
    args = parse()
    distributed.join(torch.device("cpu"))
    ask = connect(args)
    test = testsets.TestSet(**cli.given(args, *testsets.FLAGS))
    out = args.out or Path("runs", re.sub(r"[^\w.-]+", "-", args.model), test.file_name())
    if test.name in SKIPS and not test.skip:
        for_qwen, for_gemini = SKIPS[str(test.name)]
        test.skip = for_gemini if "gemini" in args.model.lower() else for_qwen
    protocol = test.protocol(resolution=224, fps=3)
    videos = test.videos(protocol)
    pairs = defaultdict(list)
    for video in videos:
        if "pair" not in video.label:
            raise BadInput(f"{video}: has no partner to be judged against; --data needs pairs")
        pairs[video.label["pair"]].append(video)

    def score(missing: list[Video], progress: object) -> list[Line]:
        lines = judge(ask, pairs[missing[0].label["pair"]], protocol, args.seed)
        return [lines[video] for video in missing]

    def announce(requests: int) -> None:
        distributed.print_main(
            f"Sending {cli.counted(requests, 'request')} to {args.model}, into {out}"
        )

    settings = {"weights": args.model, "seed": args.seed, "max_tokens": args.max_tokens}
    settings |= {**test.settings, "skip": protocol.skip, "resolution": protocol.resolution}
    about = {"model": args.model, "settings": settings}
    lines = surprise.write_scores(out, videos, score, about, unit="pair", announce=announce)
    refused = {line["pair"] for line in lines if "refused" in line.get("tags", [])}
    distributed.print_main(
        f"Refused: {len(refused):,} of {len(pairs):,} pairs ({len(refused) / len(pairs):.1%})"
    )


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("--url", required=True, help="the endpoint, up to /chat/completions")
    add("--model", required=True, help="its name there")
    add("--out", type=Path, help="the scores file (default: in runs/MODEL)")
    add("--seed", type=cli.whole(0), default=0, help="for the order of each pair's videos")
    add("--max-tokens", type=cli.whole(1), default=2048, help="the longest answer")
    add("--timeout", type=float, default=600, help="seconds to wait for one")
    testsets.add_flags(parser, windows=False)
    args = parser.parse_args()
    if not args.url.startswith(("http://", "https://")):
        parser.error("--url must begin with http:// or https://")
    return args


if __name__ == "__main__":
    cli.run(main)
