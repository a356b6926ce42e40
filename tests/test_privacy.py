"""What counts as a secret or a path, and what only looks like one."""

from pathlib import Path

import pytest

from deepinv import privacy
from deepinv.privacy import masked, shareable_settings, shareable_text, without_secrets


@pytest.fixture(autouse=True)
def _forgetful(monkeypatch):
    monkeypatch.setattr(privacy, "_remembered", set())


@pytest.mark.parametrize(
    "settings",
    [
        *({key: "Zq7Zq7"} for key in ("token", "use_auth_token", "accessToken", "HF_TOKEN", "pwd")),
        *({key: "Zq7Zq7"} for key in ("api_key", "apiKey", "aws_secret_access_key", "password")),
        {"key": "Zq7Zq7aaaabbbb"},
        {"auth": ["me", "Zq7Zq7"]},
        {"credentials": {"value": "Zq7Zq7"}},
        {"mirrors": [{"headers": {"Authorization": "Zq7Zq7"}}]},
        {"header": "Bearer Zq7Zq7"},
        {"proxies": {"https": "http://me:Zq7Zq7@host:8080"}},
        {"url": "https://Zq7Zq7@host/net.pt"},
        {"url": "https://host/net.pt?a=1&token=Zq7Zq7&b=2"},
        {"url": "https://host/net.pt?X-Amz-Signature=Zq7Zq7aaaabbbb"},
        {"login": "hf_Zq7Zq7" + "a" * 28},
        {"terms": {"mine": {"token": "Zq7Zq7"}}},
    ],
    ids=str,
)
def test_a_secret(settings):
    hidden = without_secrets({"options": settings})
    assert "Zq7" not in str(hidden)
    assert without_secrets(hidden) == hidden
    assert "Zq7" not in masked(f"401: {settings}")
    assert masked("Zq7Zq7") != "Zq7Zq7" or "aaaa" in str(settings)


def test_what_only_looks_like_a_secret():
    settings = {"class_token": False, "reg_tokens": 4, "global_pool": "token", "token": True}
    settings |= {"token_mixer": "pool", "weights_key": "ModelEma2Weights", "key": "layer3"}
    settings |= {"factory": "secret_net.py:build", "data": "runs/token=abcd/me@work"}
    settings |= {"terms": {"token": {"_target_": "terms.Token"}}, "author": "somebody"}
    assert without_secrets(settings) == settings
    without_secrets({"auth": ["ubuntu", "Zq7Zq7"]})
    for text in ("/home/ubuntu", "cannot read /a/secrets: no", "a.token=${oc.env:HF_TOKEN}"):
        assert masked(text) == text


@pytest.mark.parametrize("text", ["a.token=Zq", "a={b:{token:Zq}}", "{a: 1, pwd: 'a b\\' Zq'}"])
def test_a_secret_that_no_settings_have_held(text):
    assert "Zq" not in masked(text)


def test_paths(tmp_path):
    (folder := tmp_path / "Ada Lovelace" / "my photos").mkdir(parents=True)
    text = f"{folder}/a.png, '{tmp_path}/gone/b.pt' and file://{folder}: not {Path.home()}"
    assert shareable_text(text) == ".../a.png, '.../b.pt' and file://.../my photos: not ~"
    assert shareable_text('it fails: File "net.py", line 3, in f\n  y = x') == "it fails: ..."
    for text in ("/layer1/conv/Conv", "1/f noise in images/", "https://host/tmp/a", "a / b"):
        assert shareable_text(text) == text
    settings = {"a": ["/no/such/net.py:build"], "b": "C:\\Users\\Ada L\\a.pt", "classes": ["/m/01"]}
    expected = {"a": [".../net.py:build"], "b": ".../a.pt", "classes": ["/m/01"]}
    assert shareable_settings(settings) == expected
