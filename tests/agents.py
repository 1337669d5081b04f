"""Scripted agents. The example that the first message shows is their material."""

import re

from fusedmm._core.timing import Gain, gains_over
from fusedmm._tuning.search import contest, loop

PLANS = "1. Rows in order.\n2. The same again."


def example_in(messages):
    return re.findall(r"```c\n(.*?)```", messages[0]["content"], re.DOTALL)[-1]


def fenced(code):
    return f"Here it is.\n```c\n{code}\n```\n"


def edited(*changes):
    """A reply that is the example with each old text replaced by the new one."""

    def reply(messages):
        code = example_in(messages)
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in code
            code = code.replace(old, new)
        return fenced(code)

    return reply


class Scripted:
    """Proposes plans, then gives these replies."""

    def __init__(self, *replies):
        self.replies, self.requests = [PLANS, *replies], []

    def __call__(self, messages):
        self.requests.append(messages)
        reply = self.replies[len(self.requests) - 1]
        return reply(messages) if callable(reply) else reply


def fix_gains(monkeypatch, second, first=1.5, lead=1.0, spread=0.01):
    """Tests must not depend on real times. All else of the verifier's verdict stays."""
    judge = loop.Loop.__post_init__

    def around(gain):
        return Gain(gain - spread, gain, gain + spread)

    def second_timing(ours, others, turns):
        gains_over(ours, others, 2)
        return [around(second)]

    def start(self):
        verify = self.verify
        self.verify = lambda code, rival: verify(code, rival)._replace(
            gains=[around(first), *[around(lead)] * bool(rival)]
        )
        judge(self)

    monkeypatch.setattr(loop.Loop, "__post_init__", start)
    monkeypatch.setattr(contest, "gains_over", second_timing)
