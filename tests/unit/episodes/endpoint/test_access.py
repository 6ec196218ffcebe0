"""Who may use the server. These tests open no socket."""

import pytest

from rollgrove import InputError
from rollgrove.episodes.endpoint.access import KEY_VARIABLE, find_api_key, is_same_key, refuse_web_page
from rollgrove.episodes.endpoint.errors import ApiError


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example", "127.0.0.1.example"])
def test_only_loopback_needs_no_key(host, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "")
    assert [find_api_key(None, local) for local in ("127.0.0.1", "::1", "localhost")] == [None] * 3
    with pytest.raises(InputError, match="needs an API key"):
        find_api_key(None, host)
    with pytest.raises(InputError, match="one or more ASCII"):
        find_api_key("", host)
    monkeypatch.setenv(KEY_VARIABLE, "stored")
    assert (find_api_key(None, host), find_api_key("given", host)) == ("stored", "given")


def test_keys_are_compared_whole():
    assert [is_same_key(key, "key") for key in ("key", "ke", "keys", "", "kéy")] == [True] + [False] * 4


def test_web_pages_are_refused():
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:8000", "[::1]:8000"):
        refuse_web_page(host, None)
    for host, origin in [("", None), ("localhost.example:80", None), ("localhost", "null"), ("localhost", "")]:
        with pytest.raises(ApiError, match="has no API key"):
            refuse_web_page(host, origin)
