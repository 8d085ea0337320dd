"""The errors that a user can cause. The command line prints them as one sentence, with no traceback."""

import re

# Where in its C++ source ONNX Runtime failed: a file, a line and a function's signature.
_SOURCE = re.compile(r"\S+\.(?:cc|cu|h):\d+ [^(]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? ")


class InputError(Exception):
    """A file, an argument or the installation cannot be used. The message says why and what to do."""


class MismatchError(Exception):
    """A rewritten model does not give its original's answers."""


def first_cause(error: BaseException) -> BaseException:
    return first_cause(error.__cause__) if error.__cause__ else error


def describe_error(error: BaseException) -> str:
    """The gist of an error from ONNX Runtime, on one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return _SOURCE.sub("", re.sub(r"^.*Status Message: |^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text))[:400]
