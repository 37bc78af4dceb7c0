"""The paper's two comparison systems: a pixel predictor, and a language model behind a server."""

import base64
import http.server
import io
import json
import math
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_lines, save_tiny, write_lines
from media import noise, write_images
from PIL import Image
from test_figures import drawn, labels  # noqa: F401

from extras import mllm, videomae


def save_videomae(folder, seed, kind="VideoMAEForPreTraining"):
    import transformers

    torch.manual_seed(seed)
    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    sizes |= {f"decoder_{name}": size for name, size in sizes.items()}
    config = transformers.VideoMAEConfig(
        image_size=16, patch_size=8, initializer_range=0.2, **sizes
    )
    net = getattr(transformers, kind)(config).eval()
    net.save_pretrained(folder)
    return net


def test_videomaes_surprise_is_its_own_reconstructions_error(command):
    frames, found = noise(18), []
    for seed in (0, 1):
        net = save_videomae(f"mae{seed}", seed)
        command(
            "extras/videomae.py",
            "--model",
            f"mae{seed}",
            "--data",
            write_images("v", frames),
            "--contexts",
            6,
        )
        [line] = read_lines(next(Path(f"runs/mae{seed}").glob("*.jsonl")))
        clip = torch.tensor(frames[2:]) / 255
        normalised = (clip - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
            [0.229, 0.224, 0.225]
        )
        guess = net(normalised.permute(0, 3, 1, 2)[None], torch.arange(32)[None] >= 12).logits
        patches = (
            clip[6:].view(5, 2, 2, 8, 2, 8, 3).permute(0, 2, 4, 1, 3, 5, 6).reshape(20, 128, 3)
        )
        truth = (patches - patches.mean(1, keepdim=True)) / (patches.std(1, keepdim=True) + 1e-6)
        assert line["surprise"][0][1] == pytest.approx(
            (guess - truth.flatten(1)).square().mean().item(), 1e-5
        )
        found.append(line["surprise"][0][1])
    assert abs(found[0] - found[1]) > 0.01


def test_videomaes_scores_are_not_resumed_by_other_code(command, refusal, monkeypatch):
    save_videomae("mae", 0)
    usual = ["extras/videomae.py", "--model", "mae", "--data", write_images("v", noise(16))]
    command(*usual)
    assert "has 1 of them already" in command(*usual)
    monkeypatch.setattr(videomae, "pixel_surprise", lambda net, clips, _: torch.ones(len(clips)))
    assert "was scored by other code" in refusal(*usual)


def test_a_videomae_that_cannot_predict_is_refused(refusal):
    save_videomae("tuned", 0, "VideoMAEForVideoClassification")
    assert "tuned: has no decoder" in refusal("extras/videomae.py", "--model", "tuned")
    save_videomae("whole", 0)
    assert "only --window 16" in refusal("extras/videomae.py", "--model", "whole", "--window", 32)
    Path("whole/model.safetensors").write_text("cut")
    assert "whole: not a VideoMAE" in refusal("extras/videomae.py", "--model", "whole")


class Chat(http.server.BaseHTTPRequestHandler):
    """Replies by `script`, and then as `usual`: an answer, a status, or a function's result."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        reply = self.server.script.pop(0) if self.server.script else self.server.usual
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, int):
            reply = (reply, f"no luck with {self.headers['Authorization']}")
        if isinstance(reply, tuple):
            status, body = reply[0], {"error": {"message": reply[1]}}
            body = [body] if self.server.like_gemini else body
        else:
            choice = reply if isinstance(reply, dict) else {"message": {"content": reply}}
            status, body = 200, {"choices": [choice]}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        for name, value in self.server.retry_after.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Chat)
    server.requests, server.script, server.usual = [], [], observant
    server.like_gemini = False  # which wraps its errors in a list
    server.retry_after = {"Retry-After-Ms": "1"}
    server.handle_error = lambda *args: None  # a client that has timed out has hung up
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    url = f"http://127.0.0.1:{server.server_port}/v1"
    server.command = [
        "extras/mllm.py",
        "--url",
        url,
        "--model",
        "chat",
        "--resolution",
        16,
        "--out",
        "s.jsonl",
    ]
    yield server
    server.shutdown()
    server.server_close()


def observant(request):
    """Knows that the impossible video is the one that flickers, and talks of both."""
    parts = request["messages"][0]["content"]
    still = parts[1] == parts[2]
    return (
        "Video 1 is fine, so: **video 2**."
        if still
        else "Not Video 2, and not video 12. It is Video 1"
    )


def write_pairs(count, length=5):
    """Possible videos stand still. Impossible ones flicker."""
    for i in range(count):
        flicker = noise(length, seed=i)
        write_images(f"pairs/possible/{i}", [flicker[0]] * length)
        write_images(f"pairs/impossible/{i}", flicker)
    return "pairs"


def wins():
    return [line["surprise"][0][0] for line in read_lines("s.jsonl") if not line["possible"]]


def test_the_request_is_the_papers_and_the_last_name_counts(server, command):
    printed = command(*server.command, "--data", write_pairs(8), "--skip", 2)
    assert wins() == [1] * 8 and "Sending 8 requests" in printed and "Refused: 0 of 8" in printed
    assert {line["shown"] for line in read_lines("s.jsonl") if line["possible"]} == {1, 2}
    request = server.requests[0]
    parts = request["messages"][0]["content"]
    text = "".join(part.get("text", "#") for part in parts)
    assert text.startswith("Video 1: ###, Video 2: ###. You are seeing") and text.endswith(
        "the video name."
    )
    assert (request["temperature"], request["key"]) == (0, "Bearer sk-made-up")
    picture = Image.open(io.BytesIO(base64.b64decode(parts[1]["image_url"]["url"].split(",")[1])))
    assert (
        np.corrcoef(np.mean(picture, axis=2).ravel(), noise(1)[0].mean(axis=2).ravel())[0, 1] > 0.8
    )


@pytest.mark.slow
def test_always_saying_video_1_is_chance(server, command):
    server.usual = "Video 1"
    command(*server.command, "--data", "toy", "--scenes", 100, "--skip", 20)
    assert len(wins()) == 200 and 0.4 < np.mean(wins()) < 0.6


@pytest.mark.slow
def test_refusals_are_wrong_and_failures_are_tried_again(server, command):
    server.script = [
        "Both videos are plausible.",
        "",
        None,
        429,
        500,
        lambda request: time.sleep(1),
    ]
    printed = command(*server.command, "--data", write_pairs(5), "--timeout", 0.5)
    assert wins() == [0, 0, 0, 1, 1] and "Refused: 3 of 5 pairs (60.0%)" in printed
    assert "Sending 0 requests" in command(*server.command, "--data", "pairs")
    assert len(server.requests) == 8


@pytest.mark.parametrize(
    "answer, chosen",
    [
        ("Both Video 1 and Video 2 are plausible.", None),
        ("I see nothing wrong in either Video 1 or Video 2", None),
        ("It could be Video 1 or 2.", None),
        ("Video 1 is fine, and so is Video 2.", None),
        ("Video 2 breaks the laws of physics, unlike Video 1.", None),
        ("Video 1 and Video 2 look alike, but the answer is Video 2.", 2),
        ("Both Video 1 and Video 2 show a ball.\n\n**Video 1**", 1),
        ("Video 1 is fine. In Video 2, the ball vanishes. I hope this helps!", 2),
    ],
)
def test_an_answer_that_names_both_videos_must_conclude(answer, chosen):
    assert mllm.vote(answer) == chosen


def test_an_answer_that_is_cut_off_is_no_vote(server, command):
    def cut_off(request):
        return {"message": {"content": observant(request)}, "finish_reason": "length"}

    server.script = [cut_off, {"message": {"content": None}, "finish_reason": "length"}]
    printed = command(*server.command, "--data", write_pairs(3))
    assert wins() == [0, 0, 1] and "Refused: 0 of 3" in printed
    assert "Cut off by --max-tokens: 2 of 3 pairs" in printed


def test_a_reply_with_no_message_counts_as_wrong_and_is_not_asked_again(server, command):
    server.script = [{"finish_reason": "length"}, {"finish_reason": "content_filter"}]
    printed = command(*server.command, "--data", write_pairs(3))
    assert (
        wins() == [0, 0, 1] and "Refused: 1 of 3" in printed and "--max-tokens: 1 of 3" in printed
    )


@pytest.mark.parametrize(
    "name, edited",
    [
        ("QUESTION", ". Which of the two is odd?"),
        ("OPTIONS", {"temperature": 1}),
        ("message", lambda pair, protocol, old=mllm.message: old(pair, protocol)[1:]),
        ("vote", lambda answer: None),
    ],
)
def test_two_methods_never_share_a_file(server, command, refusal, monkeypatch, name, edited):
    command(*server.command, "--data", write_pairs(2))
    write_lines("s.jsonl", read_lines("s.jsonl")[:2])
    monkeypatch.setattr(mllm, name, edited)
    assert "another prompt or method" in refusal(*server.command, "--data", "pairs")
    assert len(server.requests) == 2 and len(read_lines("s.jsonl")) == 2


def test_half_a_pair_is_completed_with_both_videos_in_view(server, command):
    command(*server.command, "--data", write_pairs(1))
    whole = read_lines("s.jsonl")
    write_lines("s.jsonl", whole[:1])
    command(*server.command, "--data", "pairs")
    assert read_lines("s.jsonl") == whole and server.requests[0] == server.requests[1]


def test_an_error_in_reading_an_answer_keeps_its_traceback(server, attempt, monkeypatch):
    monkeypatch.setattr(mllm, "vote", lambda answer: answer.typo)
    assert "Traceback" in attempt(*server.command, "--data", write_pairs(1)).failure


@pytest.mark.parametrize("like_gemini", [False, True])
def test_a_reasoning_model_is_asked_in_its_own_terms(server, command, like_gemini):
    server.like_gemini = like_gemini

    def reasoning(request):
        for option in ("max_tokens", "temperature", "logprobs"):
            if option in request:
                return 400, f"Unsupported parameter: '{option}' is not supported with this model."
        return observant(request)

    server.usual = reasoning
    printed = command(*server.command, "--data", write_pairs(3), "--max-tokens", 77)
    assert wins() == [1, 1, 1] and "refuses temperature 0" in printed
    assert len(server.requests) == 3 + 3 and server.requests[-1]["max_completion_tokens"] == 77


def test_a_quota_by_the_minute_is_waited_out(server, command, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    server.retry_after = {}  # so the client chooses how long to wait
    server.usual = lambda request: observant(request) if sum(waits) >= 60 else 429
    command(*server.command, "--data", write_pairs(2))
    assert wins() == [1, 1] and sum(waits) >= 60


@pytest.mark.parametrize(
    "failure, tries, advice",
    [
        (429, 5 + 21, "RateLimitError"),
        (500, 5, "the same command resumes"),
        (401, 1, "AuthenticationError"),
        (404, 1, "NotFoundError"),
        (400, 2, "no luck with Bearer KEY"),
        ({}, 1, "the reply is empty"),
    ],
)
def test_a_failed_request_is_no_answer(server, command, refusal, failure, tries, advice):
    server.script, server.usual = [observant], failure
    line = refusal(*server.command, "--data", write_pairs(3))
    assert advice in line and len(server.requests) == 1 + tries and wins() == [1]
    server.usual = observant
    assert "Sending 2 requests" in command(*server.command, "--data", "pairs")
    assert wins() == [1, 1, 1] and "sk-made-up" not in line + Path("s.jsonl").read_text()


def test_probabilities_are_recorded_where_a_server_gives_them(server, command):
    def token(text, **chances):
        others = [{"token": name[1:], "logprob": math.log(p)} for name, p in chances.items()]
        return {
            "token": text,
            "logprob": math.log(chances.get(f"_{text}", 1)),
            "top_logprobs": others,
        }

    tokens = [
        token("Video "),
        token("1", _1=0.9, _2=0.1),
        token("? No, Video "),
        token("2", _1=0.2, _2=0.6),
    ]
    tokens += [token(", in frame "), token("1", _1=0.5, _2=0.4)]
    answer = "".join(one["token"] for one in tokens)
    server.script = [{"message": {"content": answer}, "logprobs": {"content": tokens}}, 400]
    command(*server.command, "--data", write_pairs(2))
    lines = read_lines("s.jsonl")
    assert {line["shown"]: line["probability"] for line in lines[:2]} == pytest.approx(
        {1: 0.25, 2: 0.75}
    )
    assert "probability" not in lines[2] and ["logprobs" in one for one in server.requests] == [
        True,
        True,
        False,
    ]


def test_there_is_no_default_address(refusal):
    assert "--url" in refusal("extras/mllm.py", "--model", "chat")


@pytest.mark.slow
def test_one_command_draws_figure_1a_from_all_four(server, command, drawn):  # noqa: F811
    save_tiny("runs/toy/checkpoint.pt")
    save_videomae("mae", 0)
    command("surprise.py", "--scenes", 3, "--out", "jepa.jsonl")
    command("surprise.py", "--scenes", 3, "--untrained", 1, "--out", "untrained.jsonl")
    command("extras/videomae.py", "--model", "mae", "--scenes", 3, "--out", "mae.jsonl")
    command(*server.command, "--scenes", 2)
    files = ["jepa.jsonl", "mae.jsonl", "s.jsonl", "untrained.jsonl"]
    assert "1a.png" in command("extras/figures.py", *files)
    assert labels(drawn["1a"]) == ["runs/toy", "mae", "chat", "untrained"]
