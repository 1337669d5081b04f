"""The agents that `tune` takes: a bound on any callable, and a client for chat servers."""

import dataclasses
import json
import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from fusedmm._core.dense import as_count
from fusedmm._core.extras import require

Message = dict[str, str]
Chat = Callable[[list[Message]], str]

REPLY_TOKENS = 8192
TRIES = 3
_MOST_REPLY_BYTES = 2**23
_LIMIT_FIELDS = "max_tokens", "max_completion_tokens"


class Reply(NamedTuple):
    text: str
    tokens: int = 0  # sent and received, if the server says
    is_cut_off: bool = False


class TransientError(ConnectionError):
    """The same request may succeed later. A busy server gets more patience than a failing one."""

    def __init__(self, message: str, is_busy: bool = False, wait: float | None = None) -> None:
        super().__init__(message)
        self.is_busy, self.wait = is_busy, wait

    def seconds_before(self, retry: int) -> float:
        return min(0.5 * 2.0 ** min(retry, 8) if self.wait is None else max(self.wait, 0), 60)


def _asked_wait(headers: Any) -> float | None:
    """Return the seconds that a response's headers ask the client to wait, if any."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        if headers.get(name, "").replace(".", "", 1).isdecimal():
            return float(headers[name]) * unit
    return None


def _stops_short(body: bytes) -> bool:
    """Return whether the body is JSON that broke off.

    Nothing else shows that where a server states no length.
    """
    try:
        json.loads(body)
    except (ValueError, RecursionError):
        return body.lstrip()[:1] in (b"", b"{")
    return False


def _reply_in(body: bytes) -> Reply:
    answer = json.loads(body)
    choice, usage = answer["choices"][0], answer.get("usage") or {}
    content = (choice.get("message") or {}).get("content") or ""
    if not isinstance(content, str):  # a list of parts
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    return Reply(
        content, int(usage.get("total_tokens") or 0), choice.get("finish_reason") == "length"
    )


@dataclasses.dataclass(frozen=True)
class Agent:
    """A callable for `tune`, with bounds other than the defaults. `tune`'s budget bounds its time.

    Parameters
    ----------
    chat : callable
        Takes a list of messages, each a dict of ``"role"`` and ``"content"``, and returns the text
        of the reply.
    rounds : int
        The most requests. The first asks for plans, and each later one for a kernel.
    tokens : int
        No request is made that would take those sent and received past this. Unless a
        `ChatServer` reports them, three characters count as a token.
    """

    chat: Chat
    _: dataclasses.KW_ONLY
    rounds: int = 12
    tokens: int = 200_000

    def __post_init__(self) -> None:
        if not callable(self.chat):
            raise TypeError(
                f"the agent is of type {type(self.chat).__name__}; expected a callable from chat "
                "messages to text, such as ChatServer(model)"
            )
        as_count(self.rounds, "rounds", 1)
        as_count(self.tokens, "tokens", 1)

    def __call__(self, messages: list[Message]) -> str:
        return self.chat(messages)


class ChatServer:
    """An agent on any OpenAI-compatible server: a hosted one, vLLM, Ollama or llama.cpp.

    It needs the ``agent`` extra. The key is ``OPENAI_API_KEY``'s, if that is set. A server that
    fails, or whose answer breaks off, is tried three times. During `tune`, a busy one is tried
    until the budget runs out.

    Parameters
    ----------
    model : str
        The server's name for the model.
    base_url : str, optional
        Such as ``"http://localhost:11434/v1"``. By default ``OPENAI_BASE_URL``, or else OpenAI's.
    reply_tokens : int
        The longest reply, reasoning included.
    **options
        More fields for each request, such as ``temperature``. ``max_tokens`` or
        ``max_completion_tokens`` takes the place of `reply_tokens`. Only one limit is sent.
    """

    def __init__(
        self,
        model: str,
        base_url: str | None = None,
        *,
        reply_tokens: int = REPLY_TOKENS,
        **options: Any,
    ) -> None:
        if not isinstance(model, str):
            raise TypeError(f"model is of type {type(model).__name__}; expected a name")
        if base_url is not None and not str(base_url).startswith(("http://", "https://")):
            raise ValueError(
                f"base_url is {base_url!r}; expected it to start with http:// or https://"
            )
        most = as_count(reply_tokens, "reply_tokens", 1)
        self._openai = require("openai", "ChatServer", "agent")
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # the client would quote it
            raise ValueError("OPENAI_API_KEY holds a line break or the like; expected plain ASCII")
        # A local model can outlast the client's ten minutes, and a retry would start it again.
        timeout = self._openai.Timeout(3600, connect=10)
        self._client = self._openai.OpenAI(
            base_url=base_url, api_key=self._key or "none", timeout=timeout, max_retries=0
        )
        # OpenAI's newer models refuse the older name, and some other servers ignore the newer.
        is_openai = self._client.base_url.host.endswith((".openai.com", ".azure.com"))
        limits: dict[str, int | None] = {
            name: options.pop(name) for name in _LIMIT_FIELDS if name in options
        }
        self._most: int | None
        self._limit_field, self._most = min(
            limits.items(),
            key=lambda limit: math.inf if limit[1] is None else limit[1],
            default=(_LIMIT_FIELDS[is_openai], most),
        )
        self._model, self._options = model, options

    def _without_key(self, text: str) -> str:
        """Remove the API key from a text, since servers quote a wrong key in their errors.

        A short key is left, as it is a placeholder and may be an ordinary word.
        """
        return text.replace(self._key, "[the key]") if len(self._key) >= 8 else text

    def _body(self, messages: list[Message]) -> bytes:
        fields, body = {self._limit_field: self._most} | self._options, bytearray()
        with self._client.chat.completions.with_streaming_response.create(
            model=self._model, messages=messages, extra_body=fields
        ) as response:
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > _MOST_REPLY_BYTES:
                    break
        return bytes(body)

    def ask(self, messages: list[Message], may_rename: bool = True) -> Reply:
        """Send one request. Raise `ConnectionError` if the server gives no chat completion."""
        try:
            body = self._body(messages)
        except self._openai.APIStatusError as error:
            status, text = error.status_code, self._without_key(str(error))
            if may_rename and status in (400, 422) and self._limit_field in text:
                self._limit_field = _LIMIT_FIELDS[self._limit_field == _LIMIT_FIELDS[0]]
                return self.ask(messages, False)
            is_busy = status == 429 and error.code != "insufficient_quota"
            if is_busy or status in (408, 409) or status >= 500:
                raise TransientError(text, is_busy, _asked_wait(error.response.headers)) from None
            raise ConnectionError(text) from None
        except (TypeError, ValueError):  # messages or options that cannot be sent
            raise
        except Exception as error:  # in mid-body, the client lets its HTTP library's errors through
            raise TransientError(
                self._without_key(f"{error} {error.__cause__ or ''}".strip())
            ) from None
        if len(body) > _MOST_REPLY_BYTES:
            raise ConnectionError(f"the server's answer has over {_MOST_REPLY_BYTES:,} bytes")
        try:
            reply = _reply_in(body)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            shown = self._without_key(body.decode(errors="replace"))[:300]
            kind = TransientError if _stops_short(body) else ConnectionError
            raise kind(f"the server's answer is no chat completion: {shown}") from None
        return reply._replace(text=self._without_key(reply.text))

    def __call__(self, messages: list[Message]) -> str:
        for retry in range(TRIES - 1):
            try:
                return self.ask(messages).text
            except TransientError as error:
                time.sleep(error.seconds_before(retry))
        return self.ask(messages).text
