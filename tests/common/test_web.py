from urllib.parse import urlsplit

import httpx
import pytest

from fewfed.common.errors import InputError
from fewfed.common.web import page_app, serving


@pytest.fixture(scope="module")
def url():
    app = page_app("frame.html", files=[])

    @app.post("/wrong")
    def wrong():
        raise InputError("Mend it.")

    with serving(app) as url:
        yield httpx.URL(url)


def get(url, **headers):
    return httpx.get(url, headers=headers, trust_env=False)


@pytest.mark.parametrize("path", ["/", "/static/frame.js"])
def test_every_request_needs_the_token(url, path):
    token, bare = url.params["token"], url.copy_with(path=path, query=None)
    assert get(bare).status_code == 401
    assert get(bare.copy_set_param("token", "é" + token)).status_code == 401
    assert get(bare, authorization=f"Bearer {token}").status_code == 200
    reply = get(url.copy_with(path=path))
    assert reply.status_code == 200
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    assert (reply.headers["cache-control"], reply.headers["referrer-policy"]) == ("no-store", "no-referrer")
    assert "set-cookie" not in reply.headers


def test_other_hosts_and_origins_are_refused_but_a_tunnel_is_not(url):
    assert get(url, host="localhost.example.org").status_code == 403
    assert get(url, origin="http://127.0.0.1:1").status_code == 403
    assert get(url, origin="null").status_code == 403
    assert get(url, host="localhost:9", origin="http://localhost:9").status_code == 200


def test_bad_input_is_explained_and_nothing_else_is_served(url):
    reply = httpx.post(url.copy_with(path="/wrong"), trust_env=False)
    assert (reply.status_code, reply.json()) == (400, {"error": "Mend it."})
    assert get(url.copy_with(path="/docs")).status_code == 404


def test_a_taken_port_is_named_and_a_given_token_is_used(url):
    app = page_app("frame.html", files=[])
    with pytest.raises(InputError, match=f"port {url.port}: address already in use"), serving(app, url.port):
        pass
    with serving(app, token="a b&c") as other:
        assert urlsplit(other).hostname == "127.0.0.1"
        assert get(other).status_code == 200
