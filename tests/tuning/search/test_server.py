"""A scripted server on loopback drives the real client, compiler and verifier."""

import contextlib
import gzip
import http.server
import json
import logging
import pickle
import threading

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from agents import PLANS, edited, example_in, fenced, fix_gains
from support import assert_close, features, matrix

import fusedmm as fm
from fusedmm._cli import main
from fusedmm._tuning.agents import TransientError

pytest.importorskip("openai")

KEY = "sk-not-a-real-key-0123456789"
A, X = matrix([3, 0, 40, 1] * 150 + [5], 90), features(90, 5)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.path, self.headers["Authorization"], request))
        step = server.script.pop(0)
        step = step(request["messages"]) if callable(step) else step
        if isinstance(step, bytes):  # all that is sent before the connection closes
            self.wfile.write(step)
            return
        status, body = 200, step
        if isinstance(step, int):
            status, body = step, {"error": {"message": f"no luck with {KEY}"}}
        elif isinstance(step, tuple):
            status, body = step
        elif not isinstance(step, dict):
            body = {"choices": [{"message": {"role": "assistant", "content": step}}]}
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # the client leaves a long answer unread
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.script = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def completion(content, **fields):
    return {"choices": [{"message": {"role": "assistant", "content": content}, **fields}]}


def tune(server, *script, rounds=12):
    server.script += script
    agent = fm.Agent(fm.ChatServer("scripted", server.url, temperature=0.5), rounds=rounds)
    return fm.tune(fm.spmm, A, X, budget=600, agent=agent)


ROWS = "for (int64_t i = task * 256;"
REPLAYS = edited(
    "return EDGES * sizeof(real);",
    "return EDGES * sizeof(real) + 8;",
    "needs->tasks[0] = (ROWS + 255) / 256;",
    """void *memo = calloc(ROWS * WIDTH + 1, sizeof(real));
    memcpy((real *)state + EDGES, &memo, 8);
    needs->tasks[0] = 1;""",
    ROWS + " i < (task + 1) * 256 &&",
    """real *memo;
    memcpy(&memo, values + EDGES, 8);
    if (memo[ROWS * WIDTH]++) { memcpy(call->Z, memo, ROWS * WIDTH * sizeof(real)); return; }
    for (int64_t i = 0;""",
    "z[k] += v;",
    "memo[i * WIDTH + k] = z[k] += v;",
)
FAULTS = [
    (edited("z[k] = 0;", "z[k] = 0"), "kernel.c:"),
    (edited("values[e] * y[k]", "values[e] + y[k]"), "row 0 of 601 is the first wrong one"),
    (REPLAYS, "In a second call, with new ones, row 0 of 601"),
    (edited("i < ROWS", "i < ROWS - 1"), "row 600 of 601 is the first wrong one. It has 5 edges"),
    (edited("z[k] = 0;", "*(volatile real *)0 = 0;"), "It crashed in the kernel: Segm"),
    (edited(ROWS, f"for (volatile int ever = 1; ever;);\n{ROWS}"), "too long in the kernel"),
    ("", "Your reply was empty"),
    (None, "Your reply was empty"),
    (lambda messages: fenced(example_in(messages))[:400], "cut off"),
]


def test_every_fault_is_told_to_the_model_and_a_correct_kernel_wins(
    server, monkeypatch, cache, caplog
):
    fix_gains(monkeypatch, 1.3)
    caplog.set_level(logging.DEBUG)
    # The verifier's children, and the compiler that they or this process start, must lack the key.
    compiler = cache.parent / "cc"
    compiler.write_text(f'#!/bin/sh\nenv >>{cache.parent}/seen\nexec cc "$@"\n', encoding="utf-8")
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))

    P = tune(server, 429, PLANS, 500, *(reply for reply, _ in FAULTS), edited(), "", rounds=12)
    feedback = [request["messages"][-1]["content"] for _, _, request in server.requests[4:]]
    for told, wanted in zip(
        feedback, [*(told for _, told in FAULTS), "It is correct"], strict=True
    ):
        assert wanted in told
    assert "the limit is" in feedback[-1]
    path, authorization, request = server.requests[0]
    assert (path, authorization) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (request["model"], request["temperature"], request["max_tokens"]) == (
        "scripted",
        0.5,
        8192,
    )

    assert "(rounds: 12, kernels: 7, correct: 1)\nthe winner is 1.30 times as fast" in P.explain()
    assert "    FM_KERNEL void kernel(" in P.explain()
    assert_close(fm.spmm(P, X), reference.spmm(A, X))
    (entry,) = (cache / "kernels-1").iterdir()
    assert "It crashed in the kernel" in entry.read_text(encoding="utf-8")
    seen = (cache.parent / "seen").read_bytes()
    assert b"PATH=" in seen
    kept = [path.read_bytes() for path in cache.rglob("*") if path.is_file()]
    assert not any(
        KEY.encode() in each for each in (seen, caplog.text.encode(), pickle.dumps(P), *kept)
    )


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ([(429, {"error": {"code": "insufficient_quota", "message": "pay"}})], "pay"),
        ([429] * 5 + [401], "401"),
        ([completion("", finish_reason="length")] * 3, "raise reply_tokens"),
        ([completion(PLANS) | {"usage": {"total_tokens": 200_000}}], "the tokens ran out"),
        ([completion("x" * 2**23)], "answer has over 8,388,608 bytes"),
        ([PLANS, 500, 500, 500], "500"),
        ([401], "no luck with [the key]"),
        ([{"detail": "not here"}], "no chat completion"),
    ],
)
def test_a_failing_server_leaves_the_built_in_plan_and_the_reason(server, script, reason, caplog):
    P = tune(server, *script)
    assert not server.script
    for text in (P.explain(), caplog.text):
        assert reason in text
        assert "the built-in kernel stays" in text
        assert KEY not in text
    assert_close(fm.spmm(P, X), reference.spmm(A, X))


def test_the_forms_of_a_reply(server):
    chat = fm.ChatServer("m", server.url)
    parts = [{"type": "thinking"}, {"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    server.script += [completion(parts), {"choices": [{"message": None}]}, 429, 500, "c"]
    assert [chat([]) for _ in range(3)] == ["ab", "", "c"]


def test_a_server_that_refuses_max_tokens(server):
    chat = fm.ChatServer("m", server.url, reply_tokens=7)
    server.script += [
        (400, {"error": {"message": "Unsupported parameter: 'max_tokens'"}}),
        "a",
        "b",
    ]
    assert [chat([]), chat([])] == ["a", "b"]
    sent = [(r.get("max_tokens"), r.get("max_completion_tokens")) for _, _, r in server.requests]
    assert sent == [(7, None), (None, 7), (None, 7)]


HALF = b'{"choices": [{"message": {"content": "caf\xc3'
BROKEN_OFF = {
    "short of its length": b"HTTP/1.1 200 OK\r\nContent-Length: 900\r\n\r\n" + HALF,
    "in a chunk": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nfff\r\n" + HALF,
    "of no stated length": b"HTTP/1.0 200 OK\r\n\r\n" + HALF,
    "compressed": b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(HALF)[:30],
    "before its body": b"HTTP/1.0 200 OK\r\n\r\n",
    "in its headers": b"HTTP/1.1 200 OK\r\nContent-",
    "in an error": b'HTTP/1.1 503 Unavailable\r\nContent-Length: 900\r\n\r\n{"error',
}


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(TransientError, "seconds_before", lambda error, retry: 0)


@pytest.mark.usefixtures("no_pauses")
@pytest.mark.parametrize("answer", BROKEN_OFF.values(), ids=BROKEN_OFF)
def test_an_answer_that_breaks_off_is_tried_three_times(server, answer):
    chat = fm.ChatServer("m", server.url)
    server.script += [answer, answer, "whole", answer, answer, answer]
    assert chat([]) == "whole"
    with pytest.raises(ConnectionError):
        chat([])
    assert len(server.requests) == 6


@pytest.mark.usefixtures("no_pauses")
def test_a_search_outlasts_broken_answers_and_keeps_its_best_when_the_server_fails(
    server, monkeypatch
):
    fix_gains(monkeypatch, 1.3)
    broken = BROKEN_OFF["short of its length"]
    P = tune(server, broken, PLANS, broken, edited(), broken, broken, broken)
    assert "(rounds: 2, kernels: 1, correct: 1)\nthe winner is 1.30 times as fast" in P.explain()


def test_a_web_page_is_not_tried_again(server):
    server.script += [b"HTTP/1.0 200 OK\r\n\r\n<html></html>"]
    with pytest.raises(ConnectionError, match="no chat completion: <html>"):
        fm.ChatServer("m", server.url)([])
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({"max_completion_tokens": 5}, {"max_completion_tokens": 5}),
        ({"max_tokens": 5, "reply_tokens": 3}, {"max_tokens": 5}),
        ({"max_tokens": None, "max_completion_tokens": 5}, {"max_completion_tokens": 5}),
        ({"max_tokens": 4, "max_completion_tokens": 5}, {"max_tokens": 4}),
    ],
)
def test_one_limit_is_sent_and_renamed_if_it_is_refused(server, options, sent):
    ((name, most),) = sent.items()
    (other,) = {"max_tokens", "max_completion_tokens"} - {name}
    server.script += [(400, {"error": {"message": f"Unsupported parameter: '{name}'"}}), "a"]
    assert fm.ChatServer("m", server.url, **options)([]) == "a"
    limits = [{k: v for k, v in r.items() if "tokens" in k} for _, _, r in server.requests]
    assert limits == [sent, {other: most}]


def test_a_key_with_a_line_break_is_refused_without_quoting_it(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n{KEY}")
    with pytest.raises(ValueError, match="line break") as raised:
        fm.ChatServer("m", server.url)
    assert KEY not in str(raised.value)


@pytest.fixture
def file(tmp_path):
    sp.save_npz(tmp_path / "A.npz", A)
    return str(tmp_path / "A.npz")


@pytest.mark.parametrize("op", ["spmv", "spgemm"])
def test_the_command_searches_and_tune_finds_its_winner(server, file, op, monkeypatch, capsys):
    fix_gains(monkeypatch, 1.2)
    monkeypatch.setattr(logging.getLogger("fusedmm"), "level", logging.NOTSET)
    monkeypatch.delenv("OPENAI_API_KEY")
    command = ["tune", file, "--op", op, "--model", "m", "--base-url", server.url, "--rounds", "2"]
    assert main([*command, "--dry-run"]) == 0
    shown, server.script = capsys.readouterr().out, [PLANS, edited()]
    assert not server.requests
    assert main(command) == 0
    assert "the winner is 1.20 times" in capsys.readouterr().out
    system, user = (message["content"] for message in server.requests[0][2]["messages"])
    assert system in shown
    assert user.partition("The library")[0].partition("chose")[0] in shown

    fn, operand = (fm.spmv, X[:, 0]) if op == "spmv" else (fm.spgemm, A.T.tocsr())
    assert "the winner is" in fm.tune(fn, A, operand).explain()
    assert main([*command, "--dry-run"]) == 0
    assert capsys.readouterr().out.startswith("Nothing would be sent")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--base-url", "http://127.0.0.1"], "expected --model too"),
        (["--model", "m", "--base-url", "127.0.0.1:1"], "expected it to start with http://"),
        (["--op", "spgemm", "--width", "3"], "has no features"),
        (["--op", "spgemm", "--plot"], "spgemm has none"),
    ],
)
def test_bad_options(file, options, message, capsys):
    assert main(["tune", file, *options]) == 1
    assert message in capsys.readouterr().err


def test_none_of_the_users_numbers_is_sent(server):
    B = sp.csr_array((np.full(A.nnz, 0.7654321), A.indices, A.indptr), A.shape)
    server.script += [PLANS, edited("values[e] * y[k]", "values[e] * 0"), ""]
    agent = fm.Agent(fm.ChatServer("m", server.url), rounds=3)
    fm.tune(fm.spmm, B, np.full((90, 2), 0.1234567), budget=600, agent=agent)
    sent = json.dumps([request for _, _, request in server.requests])
    assert "is the first wrong one" in sent
    assert not any(
        digits in sent for digits in ("765432", "123456", str(A.indices[:3].tolist())[1:-1])
    )
