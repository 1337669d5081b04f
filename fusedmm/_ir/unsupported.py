"""The one error by which a rule says that it cannot express a call."""


class Unsupported(TypeError):
    """A call cannot become part of an expression.

    An edge function's author sees the message. A fused layer runs PyTorch's code instead, and
    reports the `reason` and the `advice`, which are empty where nothing is lost by that.
    """

    def __init__(self, reason: str = "", message: str = "", advice: str = "") -> None:
        super().__init__(message or reason)
        self.reason, self.advice = reason, advice


def untraceable(action: str, advice: str = "") -> Unsupported:
    """Return the error for a function that does `action`, such as "uses einsum with dots"."""
    message = f"fn {action}, which cannot be traced"
    return Unsupported(f"it {action}", f"{message}; {advice}" if advice else message)
