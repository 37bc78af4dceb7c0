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
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from numpy.random import default_rng
from PIL import Image

import surprise
from common import cli, devices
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
# Table S3: every how many frames one is kept, for Qwen and for Gemini.
SKIPS = {"intphys": (5, 2), "grasp": (10, 10), "inflevel": (20, 30)}
MOST_FRAMES = 1000  # of one video, in one request
QUOTA_WAITS = (60, 60)  # seconds; the library's own retries are over before a minute's quota is

NAME = r"video[\s_*#]*([12])(?!\d)"
NAMED = re.compile(NAME, re.IGNORECASE)
CONCLUDED = re.compile(rf"(:|(?<!\bso )\bis|\bbe)\W*{NAME}\W*$", re.IGNORECASE)
LISTED = re.compile(rf"{NAME}\W*(and|n?or|&|/)\W*[12]\b", re.IGNORECASE)  # as in "Video 1 or 2"


# --------------------------------------------------------------------------------------------------
# The question and the answer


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
        file = io.BytesIO()
        Image.fromarray(picture.round().astype("uint8")).save(file, "JPEG", quality=95)
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


def vote(answer: str) -> int | None:
    """The video that an answer chooses, going by the last sentence that names any."""
    sentences = [sentence for sentence in re.split(r"[.!?\n]", answer) if NAMED.search(sentence)]
    if not sentences:
        return None
    last = sentences[-1]
    names = NAMED.findall(last)
    names_both = len(set(names)) == 2 or LISTED.search(last)
    if names_both and not CONCLUDED.search(last):  # as in "..., so the answer is Video 2"
        return None
    return int(names[-1])


def probability_of_first(choice: Any) -> float | None:
    """Eq. S4: P("1") / (P("1") + P("2")), at the token that completes the last name."""
    tokens = choice.logprobs.content if choice.logprobs else None
    chances = {"1": 0.0, "2": 0.0}
    said = ""
    for token in tokens or []:
        names_before = len(NAMED.findall(said))
        said += token.token
        if len(NAMED.findall(said)) > names_before:
            options = {one.token: one.logprob for one in [token, *(token.top_logprobs or [])]}
            for digit in chances:
                spellings = [text for text in options if text.strip() == digit]
                chances[digit] = sum(math.exp(options[text]) for text in spellings)
    total = sum(chances.values())
    return chances["1"] / total if total else None


def judge(
    ask: Callable[[list[Any]], Any], pair: list[Video], protocol: Protocol, seed: int
) -> dict[Video, Line]:
    """The video that the model chooses gets a surprise of 1. If none, the possible one does."""
    order = default_rng([seed, zlib.crc32(os.fsencode(pair[0].label["pair"]))]).permutation(2)
    shown = [pair[i] for i in order]
    choice = ask(message(shown, protocol))
    answer = choice.message.content or ""
    cut_off = choice.finish_reason == "length"  # the last name so far is only a passing thought
    chosen = None if cut_off else vote(answer)
    first = probability_of_first(choice) if chosen else None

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
            line["tags"] = [*video.label.get("tags", []), "cut off" if cut_off else "refused"]
        if first is not None:
            line["probability"] = first if number == 1 else 1 - first
        lines[video] = line
    return lines


# --------------------------------------------------------------------------------------------------
# The server


def connect(args: argparse.Namespace) -> Callable[[list[Any]], Any]:
    """A function from a message to the model's reply. The library retries where it may help."""
    openai = optional("openai", "mllm")
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    client = openai.OpenAI(
        base_url=args.url, api_key=key or "none", timeout=args.timeout, max_retries=4
    )
    options = {"temperature": 0, "max_tokens": args.max_tokens, "logprobs": True, "top_logprobs": 5}

    def ask(content: list[Any]) -> Any:
        messages = [{"role": "user", "content": content}]
        waits = list(QUOTA_WAITS)
        while True:
            try:
                reply = client.chat.completions.create(
                    model=args.model, messages=messages, **options
                )
                if not reply.choices[0].message:
                    raise ValueError("the reply holds no message")
                return reply.choices[0]
            # The library passes on whatever a server sends, so a wrong reply can fail in any way.
            except (
                openai.OpenAIError,
                AttributeError,
                LookupError,
                TypeError,
                ValueError,
            ) as error:
                status = getattr(error, "status_code", None)
                complaint = str(error).replace(key, "KEY") if key else str(error)
                if status in (400, 403, 422) and give_way(options, complaint):
                    continue
                if status == 429 and waits:
                    devices.print_main(f"{args.model}: over its quota; waiting {waits[0]} s")
                    time.sleep(waits.pop(0))
                    continue
                cause = " ".join(complaint.split())[:200]
                remedy = advice(status, isinstance(error, openai.APITimeoutError))
                raise BadInput(f"{args.model}: a request failed ({cause}); {remedy}") from None

    return ask


def give_way(options: dict[str, Any], complaint: str) -> bool:
    """Change an option that the server refuses, as reasoning models do. False if none is left."""
    if "max_tokens" in options and "max_tokens" in complaint:
        options["max_completion_tokens"] = options.pop("max_tokens")
    elif "temperature" in options and "temperature" in complaint:
        del options["temperature"]
        devices.print_main("The model refuses temperature 0, so its answers may vary.")
    elif "logprobs" in options:  # servers refuse these in all sorts of words
        del options["logprobs"], options["top_logprobs"]
    else:
        return False
    return True


def advice(status: int | None, timed_out: bool) -> str:
    if timed_out:
        return "raise --timeout, or send fewer frames with a larger --skip"
    if status is None:
        return "check that a chat server is running at --url"
    if status in (401, 403):
        return "set OPENAI_API_KEY to a key that may use this model"
    if status in (404, 405):
        return "check --model, and --url, which usually ends in /v1"
    if status == 429:
        return "check your quota, and run the same command to resume once it allows"
    if status < 500:
        fewer = "use a larger --skip or a smaller --max-tokens"
        return f"if the request is too large, {fewer}, or raise vLLM's --limit-mm-per-prompt"
    return "the fault is the server's; once it is back, run the same command to resume"


# --------------------------------------------------------------------------------------------------
# The command


def main() -> None:
    args = parse()
    devices.join(torch.device("cpu"))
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
        devices.print_main(
            f"Sending {cli.counted(requests, 'request')} to {args.model}, into {out}"
        )

    settings = {"weights": args.model, "seed": args.seed, "max_tokens": args.max_tokens}
    settings |= {**test.settings, "skip": protocol.skip, "resolution": protocol.resolution}
    about = {"model": args.model, "settings": settings}
    lines = surprise.write_scores(out, videos, score, about, unit="pair", announce=announce)
    refused = {line["pair"] for line in lines if "refused" in line.get("tags", [])}
    cut_off = {line["pair"] for line in lines if "cut off" in line.get("tags", [])}
    devices.print_main(
        f"Refused: {len(refused):,} of {len(pairs):,} pairs ({len(refused) / len(pairs):.1%})"
    )
    if cut_off:
        devices.print_main(
            f"Cut off: {len(cut_off):,} of {len(pairs):,} answers, which count as wrong; "
            "raise --max-tokens, with another --out"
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
