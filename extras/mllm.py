"""Ask a multimodal language model which video of each pair is impossible, as the paper does.

    python -m extras.mllm --url http://localhost:8000/v1 --model NAME --data intphys

Any OpenAI-compatible chat endpoint will do. Its key, if it wants one, comes from OPENAI_API_KEY.
Every frame is sent there. Stop it at will: the same command asks only for what is missing.
"""

import base64
import io
import math
import os
import re
import zlib
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from numpy.random import default_rng
from PIL import Image

import model
import surprise
from common import cli, files, score_writer
from common.cli import BadInput, optional
from common.scores import Line
from data import testsets
from data.testsets import Protocol, Video

QUESTION = (  # the paper's prompt, word for word, from after the two videos (its section 1.7)
    ". You are seeing a pair of videos, Video 1 and Video 2. They were both generated in a "
    "simulator, so ignore the quality of the videos. Exactly one of the two videos has an event "
    "which breaks the laws of physics. Given how objects behave on Earth, which one is it ? "
    "End your answer with the video name."
)
# Table S3: every how many frames one is kept.
QWEN_SKIPS = {"intphys": 5, "grasp": 10, "inflevel": 20}
GEMINI_SKIPS = {"intphys": 2, "grasp": 10, "inflevel": 30}
FRAMES = replace(model.SIZES["L"], fps=3, patch=1)  # the size and rate of your own videos' frames
OPTIONS = {"temperature": 0, "logprobs": True, "top_logprobs": 5}

NAME = r"video[\s_*#]*([12])(?!\d)"
NAMED = re.compile(NAME, re.IGNORECASE)
CONCLUDED = re.compile(rf"(:|(?<!\bso )\bis|\bbe)\W*{NAME}\W*$", re.IGNORECASE)
LISTED = re.compile(rf"{NAME}\W*(and|n?or|&|/)\W*[12]\b", re.IGNORECASE)  # as in "Video 1 or 2"


# --------------------------------------------------------------------------------------------------
# The question and the answer


def partners(video: Video, videos: list[Video], seed: int) -> list[Video]:
    """A video's pair, in a seeded random order: a model may favour the first or the second."""
    name = video.label["pair"]
    pair = [one for one in videos if one.label["pair"] == name]
    default_rng([seed, zlib.crc32(os.fsencode(name))]).shuffle(pair)
    return pair


def message(pair: list[Video], protocol: Protocol) -> list[Any]:
    content: list[Any] = []
    for video, title in zip(pair, ["Video 1: ", ", Video 2: "]):
        content.append({"type": "text", "text": title})
        for _, picture in islice(video.pictures(protocol), video.limit):
            file = io.BytesIO()
            Image.fromarray(picture.round().astype("uint8")).save(file, "JPEG", quality=95)
            url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
            content.append({"type": "image_url", "image_url": {"url": url}})
    return [*content, {"type": "text", "text": QUESTION}]


def identity(content: list[Any]) -> str:
    """A short name for a request: its words, its pictures and its options."""
    return files.digest(repr([content, OPTIONS]))


def vote(answer: str) -> int | None:
    """The video that an answer chooses, going by the last sentence that names any."""
    for sentence in reversed(re.split(r"[.!?\n]", answer)):
        if names := NAMED.findall(sentence):
            names_both = len(set(names)) == 2 or LISTED.search(sentence)
            if names_both and not CONCLUDED.search(sentence):  # "..., so the answer is Video 2"
                break
            return int(names[-1])
    return None


def blame(line: Line) -> int:
    """The video that the model chooses gets a surprise of 1. If none, the possible one does."""
    # In an answer that was cut off, the last name is only a passing thought.
    chosen = "cut off" not in line.get("tags", []) and vote(line["answer"])
    return int(line["shown"] == chosen if chosen else line["possible"])


def chances(tokens: list[Any]) -> list[float]:
    """P("1") and P("2"), at the token that completes the last name."""
    options: dict[str, float] = {}
    said = ""
    for token in tokens:
        if len(NAMED.findall(said + token.token)) > len(NAMED.findall(said)):
            options = {one.token: one.logprob for one in [token, *(token.top_logprobs or [])]}
        said += token.token
    return [sum(math.exp(options[text]) for text in options if text.strip() == d) for d in "12"]


def read(choice: Any, video: Video, index: int) -> Line:
    """What a reply says of the video that was shown first (0) or second (1)."""
    answer = getattr(choice.message, "content", None) or ""  # a filter may leave no message
    P = chances(getattr(choice.logprobs, "content", None) or [])
    line = video.label | {"contexts": [0], "starts": [0], "shown": index + 1, "answer": answer}
    cut_off = choice.finish_reason == "length"
    if cut_off or not vote(answer):
        line["tags"] = [*video.label.get("tags", []), "cut off" if cut_off else "refused"]
    elif any(P):
        line["probability"] = P[index] / sum(P)  # Eq. S4
    score = blame(line)
    return line | {"surprise": [[score]], "avg": score, "max": score}


# --------------------------------------------------------------------------------------------------
# The server

# The client tries again after a passing fault. This many times take two minutes, and so outlast a
# quota that goes by the minute.
PATIENT = 20


def ask(client: Any, options: dict[str, Any], content: list[Any]) -> Any:
    """The model's reply. It changes those `options` that the server refuses, for good."""
    try:
        messages = [{"role": "user", "content": content}]
        choice = client.chat.completions.create(messages=messages, **options).choices[0]
        if not (choice.message or choice.finish_reason):
            raise ValueError("the reply is empty")
        return choice
    except Exception as error:  # the client fails in as many ways as a server can
        status = getattr(error, "status_code", None)
        # Of Gemini's errors, only the body has the text.
        complaint = f"{type(error).__name__}: {getattr(error, 'body', None) or error}"

    if status == 429 and client.max_retries < PATIENT:
        print("The server says that a quota is used up; trying for two minutes.")
        return ask(client.with_options(max_retries=PATIENT), options, content)
    if status in (400, 403, 422) and give_way(options, complaint):
        return ask(client, options, content)
    cause = " ".join(complaint.replace(client.api_key, "KEY").split())[:200]
    raise BadInput(
        f"{options['model']}: a request failed ({cause}); see docs/surprise.md; "
        "the same command resumes"
    )


def give_way(options: dict[str, Any], complaint: str) -> bool:
    """Change an option that the server refuses, as reasoning models do. False if none is left."""
    if "max_tokens" in options and "max_tokens" in complaint:
        options["max_completion_tokens"] = options.pop("max_tokens")
    elif "temperature" in options and "temperature" in complaint:
        del options["temperature"]
        print("The model refuses temperature 0, so its answers may vary.")
    elif "logprobs" in options:  # servers refuse these in all sorts of words
        del options["logprobs"], options["top_logprobs"]
    else:
        return False
    return True


# --------------------------------------------------------------------------------------------------
# The command


def main() -> None:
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

    key = os.environ.get("OPENAI_API_KEY", "").strip() or "no-key"
    openai = optional("openai", "mllm")
    client = openai.OpenAI(base_url=args.url, api_key=key, timeout=args.timeout, max_retries=4)
    options = OPTIONS | cli.given(args, "model", "max_tokens")

    test = testsets.TestSet(**cli.given(args, *testsets.FLAGS))
    out = args.out or Path("runs", re.sub(r"[^\w.-]+", "-", args.model), test.file_name())
    skips = GEMINI_SKIPS if "gemini" in args.model.lower() else QWEN_SKIPS
    flags = {"skip": skips.get(test.kind)} | test.changes
    protocol = surprise.choose_protocol(test.kind, FRAMES, **flags)
    videos = test.videos(protocol)
    for video in videos:
        if "pair" not in video.label:
            raise BadInput(f"{video}: has no partner to be judged against; --data needs pairs")

    settings = {"weights": args.model, "skip": protocol.skip, "resolution": protocol.resolution}
    settings |= test.settings | cli.given(args, "seed", "max_tokens", "fps")
    with score_writer.opened(out, videos, {"model": args.model, "settings": settings}) as file:
        # An answer costs money and may vary. So the proof that this code gave the file is that it
        # would send the same request, and that it reads the same votes in the answers.
        if file.witness:
            request = identity(message(partners(file.witness, videos, args.seed), protocol))
            asked_alike = file.witness_line.get("request", request) == request
            read_alike = all([[blame(line)]] == line["surprise"] for line in file.done.values())
            if not (asked_alike and read_alike):
                raise BadInput(f"{out}: has another prompt or method; {score_writer.ADVICE}")

        turns = file.todo(unit="pair")
        print(f"Sending {cli.counted(len(turns), 'request')} to {args.model}, into {out}")
        for missing in turns:
            pair = partners(missing[0], videos, args.seed)
            content = message(pair, protocol)
            choice = ask(client, options, content)
            lines = [read(choice, video, pair.index(video)) for video in missing]
            file.append(missing, [line | {"request": identity(content)} for line in lines])

    lines = file.lines()
    surprise.summarise(lines, out)
    for tag, title in [("refused", "Refused"), ("cut off", "Cut off by --max-tokens")]:
        count = sum(tag in line.get("tags", []) for line in lines)  # both videos have the tag
        print(f"{title}: {count // 2:,} of {len(lines) // 2:,} pairs ({count / len(lines):.1%})")


if __name__ == "__main__":
    cli.run(main)
