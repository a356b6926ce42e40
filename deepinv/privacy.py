"""Keep the user's secrets and absolute paths out of what a job prints, saves and shares."""

import os
import re
from typing import Any

HIDDEN = "<hidden>"

_SECRET_KEY = re.compile(
    r"secret|passw(or)?d|passphrase|credential|(authorization|cookies?|(?<![a-z])(o?auth|pwd))$"
    r"|token[_-]?(value|\d*)$|(api|access|account|auth|licen[cs]e|private)[_-]?key",
    re.IGNORECASE,
)
# These often name a layer or a mode, so they count only if the value looks random.
_DOUBTFUL_KEY = re.compile(r"(keys?|tokens|signature|(?<![a-z])(sig|pass|pat))$", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*[A-Z0-9])[\w+/%-]{12,}=*")
_PLAIN_KEY = re.compile(r"terms\.[^.]+|weights_key|(cls|class|dist|mask|reg|register)_tokens?")
_PLAIN_VALUE = re.compile(r"|true|false|null|none|-?\d{1,3}(\.\d+)?|\$\{.*", re.IGNORECASE)
_CREDENTIALS = re.compile(
    r"(?:(?<=\w\w://)|(?<=\w\w:/))(?!\$\{)[^/\s]+(?=@)|(?<=Bearer )[\w.+/=-]+|\bhf_[A-Za-z0-9]{30,}"
)
# key=value, 'key': value, or key: value inside braces or indented. Not file.py:function.
_PAIR = re.compile(
    r"""(?P<head>(?<![\w./\\-])[\w.-]+(?:=|['"]: ?)|(?:(?<=[{,])|(?<=[{, ] ))[\w-]+: ?)"""
    r"""(?P<value>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\[[^]\n]*]|[^\s,;&}'"]*[^\s,;&}'":])"""
)
_SHORTEST_SOUGHT = 6  # characters. A shorter secret is found only beside its key
_ROOT = re.compile(r"(?:(?<![\w./\\~*>-])|(?<=file://))(?:/|[A-Za-z]:[/\\]+|\\\\)(?=[^/\\\s])")
_TRACEBACK = re.compile(r'File "[^"]+", line \d+.*', re.DOTALL)
_NAMES = ("classes", "exclude")  # these hold names such as /m/01g317 and /head/Conv

_remembered: set[str] = set()


def is_secret(key: str, value: Any) -> bool:
    """Whether the setting with the dotted name ``key`` looks like a credential."""
    parts, text = _PLAIN_KEY.sub("", key).split("."), str(value).strip("'\"[]")
    if _PLAIN_VALUE.fullmatch(text):
        return False
    is_random = _RANDOM.fullmatch(text) and any(map(_DOUBTFUL_KEY.search, parts))
    return bool(is_random or any(map(_SECRET_KEY.search, parts)))


def is_hidden(value: Any) -> bool:
    """Whether ``without_secrets`` has left nothing of a setting's ``value`` to compare."""
    return value == HIDDEN or (isinstance(value, list) and HIDDEN in value)


def _hide_in(text: str) -> str:
    def hide(pair: re.Match[str]) -> str:
        key, value = pair["head"].rstrip("=:'\" "), pair["value"]
        return pair["head"] + (HIDDEN if is_secret(key, value) else _PAIR.sub(hide, value))

    return _PAIR.sub(hide, _CREDENTIALS.sub(HIDDEN, text))


def _remember(secret: str, *, is_certain: bool) -> None:
    """A plain word among credentials may be a user's name, which paths hold too."""
    if len(secret) >= _SHORTEST_SOUGHT and (is_certain or not re.fullmatch("[a-z]{,11}", secret)):
        _remembered.add(secret)


def without_secrets(settings: Any, key: str = "") -> Any:
    """Nested ``settings``, with ``HIDDEN`` for each secret. ``masked`` knows those from now on."""
    if isinstance(settings, dict):
        return {name: without_secrets(one, f"{key}.{name}") for name, one in settings.items()}
    if isinstance(settings, list):
        return [without_secrets(one, f"{key}.{index}") for index, one in enumerate(settings)]
    if is_secret(key, settings):
        _remember(str(settings), is_certain=is_secret(key.rpartition(".")[2], settings))
        return HIDDEN
    if not isinstance(settings, str):
        return settings
    for found in _CREDENTIALS.findall(settings):
        _remember(found.rpartition(":")[2], is_certain=":" in found)
    for pair in re.finditer(r"([\w-]+)=([^\s&;]+)", settings):  # as in the query of a URL
        without_secrets(pair[2], pair[1])
    return _hide_in(settings)


def masked(text: str) -> str:
    """``text``, without what looks like a secret or was one in some settings."""
    for secret in sorted(_remembered, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _hide_in(text)


def _without_folders(text: str) -> str:
    """Only the disk can tell a path with spaces from prose, or from the name of an ONNX node."""
    for root in _ROOT.finditer(text):
        start = root.start()
        ends = (one.end() for one in re.compile(r"[/\\]+").finditer(text, root.end()))
        if end := max((end for end in ends if os.path.isdir(text[start:end])), default=0):  # noqa: PTH112
            rest = re.sub(r"^\S*[/\\](?=\w)", "", text[end:])
            return f"{text[:start]}.../{_without_folders(rest)}"
    return text


def shareable_text(text: str) -> str:
    """``text`` with no secret or traceback, and with only the last part of an absolute path."""
    text = re.sub(rf"(?<!\S){re.escape(os.path.expanduser('~'))}/?(?!\S)", "~", text)  # noqa: PTH111
    return _without_folders(_TRACEBACK.sub("...", masked(text)))


def shareable_settings(settings: Any) -> Any:
    """The same for nested ``settings``, whose paths need not exist."""

    def shorten(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: one if name in _NAMES else shorten(one) for name, one in value.items()}
        if isinstance(value, list):
            return list(map(shorten, value))
        if not isinstance(value, str):
            return value
        text = shareable_text(value)
        return re.sub(r".*[/\\](?=.)", ".../", text) if _ROOT.match(text) else text

    return shorten(without_secrets(settings))
