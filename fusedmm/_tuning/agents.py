"""The agents that `tune` takes: a bound on any callable, and a client for chat servers."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from fusedmm._core.dense import as_count
from fusedmm._core.extras import require

Message = dict[str, str]
Chat = Callable[[list[Message]], str]

REPLY_TOKENS = 8192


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
        No request is made that would take those sent and received past this. Three characters
        count as a token.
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

    It needs the ``agent`` extra. The key is ``OPENAI_API_KEY``'s, if that is set. A busy or failing
    server is tried three times.

    Parameters
    ----------
    model : str
        The server's name for the model.
    base_url : str, optional
        Such as ``"http://localhost:11434/v1"``. By default ``OPENAI_BASE_URL``, or else OpenAI's.
    reply_tokens : int
        The longest reply, reasoning included.
    **options
        More fields for each request, such as ``temperature``.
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
            base_url=base_url, api_key=self._key or "none", timeout=timeout
        )
        # OpenAI's newer models refuse the older name, and some other servers ignore the newer.
        is_openai = self._client.base_url.host.endswith((".openai.com", ".azure.com"))
        self._fields = {"max_completion_tokens" if is_openai else "max_tokens": most} | options
        self._model = model

    def _without_key(self, text: str) -> str:
        """Servers quote a wrong key in their errors. A short one is a placeholder, and a word."""
        return text.replace(self._key, "[the key]") if len(self._key) >= 8 else text

    def __call__(self, messages: list[Message]) -> str:
        try:
            reply = self._client.chat.completions.create(
                model=self._model, messages=messages, extra_body=self._fields
            )
        except self._openai.OpenAIError as error:
            failure = f"{error} {error.__cause__ or ''}".strip()
        else:
            if getattr(reply, "choices", None):
                return self._without_key(reply.choices[0].message.content or "")
            failure = f"the server's answer is no chat completion: {reply}"
        raise ConnectionError(self._without_key(failure))
