"""The conversation: plans, then a kernel for each, then improvements, until a bound is reached."""

import dataclasses
import logging
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple, NoReturn

from fusedmm._api.report import milliseconds
from fusedmm._tuning.agents import TRIES, Agent, ChatServer, Message, Reply, TransientError

from .briefing import MOST_PLANS
from .verifier import Verdict

_ATTEMPTS = 3  # at one plan
_CHARACTERS_PER_TOKEN = 3
_LONGEST_REPLY = 200_000  # characters
_WHOLE_FILE = "Reply with the whole file, in one ```c block."
_MAY_STOP = "If you expect no more gain, reply with the one word DONE instead."
_log = logging.getLogger("fusedmm")


class Submission(NamedTuple):
    code: str
    verdict: Verdict


class _Ended(Exception):
    pass


def _tokens_in(messages: list[Message]) -> int:
    return sum(len(message["content"]) for message in messages) // _CHARACTERS_PER_TOKEN


def _visible(reply: str) -> str:
    """Remove the model's reasoning, which some servers leave in the reply."""
    return reply.rpartition("</think>")[2]


def code_in(reply: str) -> tuple[str, str]:
    """Return the reply's last kernel and an empty string, or an empty string and the fault."""
    text = _visible(reply)
    parts = re.split(r"^[ \t]*```.*$", text, flags=re.MULTILINE)
    if not text.strip():
        return "", "Your reply was empty."
    if len(parts) % 2 == 0:
        return "", "Your reply was cut off inside its code. Write less."
    kernels = [code for code in parts[1::2] or parts if re.search(r"\bvoid\s+kernel\s*\(", code)]
    return (kernels[-1].strip("\r\n"), "") if kernels else ("", "Your reply defines no kernel.")


def count_plans(reply: str) -> int:
    """Count the numbered plans in a reply, as at least one."""
    numbers = re.findall(r"^\W*(?:plan\W*)?(\d)\b", _visible(reply), re.MULTILINE | re.IGNORECASE)
    return sum(str(number) in numbers for number in range(2, MOST_PLANS + 1)) + 1


@dataclasses.dataclass
class Loop:
    agent: Agent
    opening: list[Message]
    verify: Callable[[str, str], Verdict]
    limit: float  # seconds of a call
    deadline: float

    def __post_init__(self) -> None:
        self.transcript, self.rounds, self.tokens = list(self.opening), 0, 0
        self.cut_off = 0  # replies in a row
        self.tried = self.correct = 0
        self.best: Submission | None = None

    def _try(self, messages: list[Message]) -> object:
        """Ask the agent once, on a thread that is left behind if it outlasts the budget."""
        answer: Future[object] = Future()
        chat = self.agent.chat.ask if type(self.agent.chat) is ChatServer else self.agent

        def ask() -> None:
            try:
                answer.set_result(chat([dict(message) for message in messages]))
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        if wait([answer], min(self.deadline - time.perf_counter(), threading.TIMEOUT_MAX)).not_done:
            raise _Ended("the budget ran out while the agent was writing")
        return answer.result()

    def _reply_to(self, messages: list[Message]) -> object:
        """Ask the agent, and retry after a transient error.

        Retries start from this thread, so none goes out after the search has ended.
        """
        failures = retry = 0
        while True:
            try:
                return self._try(messages)
            except _Ended:
                raise
            except Exception as error:
                if isinstance(error, TransientError):
                    failures, pause = failures + (not error.is_busy), error.seconds_before(retry)
                    if failures < TRIES and time.perf_counter() + pause < self.deadline:
                        retry += 1
                        time.sleep(pause)
                        continue
                raise _Ended(f"the agent failed: {type(error).__name__}: {error}"[:600]) from error

    def _ask(self, request: str | None) -> str:
        """Return the agent's reply to this request.

        The agent also sees the opening, its plans and its last reply.
        """
        asked = [{"role": "user", "content": request}] if request else []
        lasting = len(self.opening) + 1
        messages = self.transcript[:lasting] + self.transcript[lasting:][-2:] + asked
        if self.rounds >= self.agent.rounds:
            raise _Ended("the rounds ran out")
        if self.tokens + _tokens_in(messages) > self.agent.tokens:
            raise _Ended("the tokens ran out")
        if time.perf_counter() >= self.deadline:
            raise _Ended("the budget ran out")
        reply = self._reply_to(messages)
        reply = Reply(reply) if isinstance(reply, str) else reply
        if not isinstance(reply, Reply):
            raise _Ended(f"the agent returned {type(reply).__name__}, and text was expected")
        answer = {"role": "assistant", "content": reply.text[:_LONGEST_REPLY]}
        self.transcript += [*asked, answer]
        self.rounds, self.tokens = (
            self.rounds + 1,
            self.tokens + (reply.tokens or _tokens_in([*messages, answer])),
        )
        self.cut_off = self.cut_off + 1 if reply.is_cut_off and not code_in(reply.text)[0] else 0
        if self.cut_off >= _ATTEMPTS:
            raise _Ended(
                f"{_ATTEMPTS} replies in a row were cut off at the longest reply; raise "
                "reply_tokens, or --reply-tokens"
            )
        return answer["content"]

    def _judge(self, reply: str) -> tuple[bool, str]:
        """Return whether the reply's kernel is correct, and what to tell the agent."""
        code, fault = code_in(reply)
        if code:
            self.tried += 1
            verdict = self.verify(code, self.best.code if self.best else "")
            fault = verdict.fault
        if fault:
            _log.info("round %d: %s", self.rounds, " ".join(fault.split())[:150])
            return False, fault
        self.correct += 1
        gain, *leads = verdict.gains
        feedback = (
            f"It is correct, and takes {milliseconds(verdict.seconds)}; the limit is "
            f"{milliseconds(self.limit)}. In turns with the library it is {gain}."
        )
        # Separate timings differ by more than most kernels do, so only a direct race counts.
        if is_best := not leads or leads[0].low > 1:
            self.best = Submission(code, verdict)
        for lead in leads:
            outcome = "replaces that" if is_best else "is no clear gain"
            feedback += f" In turns with your best so far it is {lead}, so it {outcome}."
        _log.info("round %d: beside the built-in kernel it is %s", self.rounds, gain)
        return True, feedback

    def _converse(self) -> NoReturn:
        reply = self._ask(None)
        plans, plan, attempts = count_plans(reply), 1, 0
        feedback = self._judge(reply)[1] if code_in(reply)[0] else ""
        task = "Write plan 1."
        while True:
            request = f"{feedback}\n\n{task} {_WHOLE_FILE} {_MAY_STOP if self.best else ''}"
            reply = self._ask(request.strip())
            if not code_in(reply)[0] and re.search(r"^\W*DONE\b", _visible(reply), re.MULTILINE):
                raise _Ended("the agent expected no more gain")
            is_correct, feedback = self._judge(reply)
            attempts += 1
            if not is_correct and attempts < _ATTEMPTS:
                task = "Put that right."
                continue
            plan, attempts = plan + 1, 0
            task = f"Write plan {plan}." if plan <= plans else "Try something else."
            if plan > plans and self.best is not None:
                is_last = self.best.code in reply
                task = (
                    "Make it faster."
                    if is_last
                    else f"Make your best faster:\n```c\n{self.best.code}\n```\n"
                )

    def run(self) -> str:
        """Hold the conversation, and return why it ended."""
        try:
            self._converse()
        except (_Ended, ChildProcessError) as ended:
            return str(ended)
