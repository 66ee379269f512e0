import asyncio

import pytest
from starlette.responses import RedirectResponse, Response

from cluster.images import sources
from cluster.images.decoding import ImageError
from cluster.images.sources import Fetcher
from engine_core.errors import StartupError
from tests.cluster.http.serving import serving


@pytest.fixture(scope="module")
def hosts():
    """A host that will be listed, another that will not, and the paths that the other was asked for."""
    asked = []

    async def other(scope, receive, send):
        asked.append(scope["path"])
        await Response(b"private")(scope, receive, send)

    async def listed(scope, receive, send):
        while scope["path"] == "/slow" and (await receive())["type"] != "http.disconnect":
            pass
        responses = {
            "/picture": Response(b"picture"),
            "/moved": RedirectResponse("/picture"),
            "/away": RedirectResponse(other_url),
            "/loop": RedirectResponse("/loop"),
            "/large": Response(bytes(sources.MAX_FILE_BYTES + 1)),
        }
        await responses.get(scope["path"], Response(status_code=404))(scope, receive, send)

    with serving(other) as other_url, serving(listed) as url:
        yield url, other_url, asked


@pytest.fixture(scope="module")
def fetch(hosts):
    fetcher = Fetcher(hosts[0].removeprefix("http://") + ", 127.0.0.1")
    return lambda url: asyncio.run(fetcher.fetch(url))


def test_a_listed_host_is_fetched_from(hosts, fetch):
    assert fetch(f"{hosts[0]}/picture") == fetch(f"{hosts[0]}/moved") == b"picture"


def test_no_other_host_or_port_is_asked_even_by_a_redirect(hosts, fetch):
    url, other_url, asked = hosts
    for target in (other_url, f"{url}/away", f"{url}@{other_url.removeprefix('http://')}"):
        with pytest.raises(ImageError, match="not in --allowed-media-domains"):
            fetch(target)
    with pytest.raises(ImageError, match="must be a `data:` URL"):
        asyncio.run(Fetcher(None).fetch(other_url))
    assert not asked


@pytest.mark.parametrize(
    ("path", "cause"), [("/loop", "redirected"), ("/large", "12 MiB"), ("/missing", "404"), ("/\n", "not valid")]
)
def test_a_failed_fetch_names_its_cause(hosts, fetch, path, cause):
    with pytest.raises(ImageError, match=cause):
        fetch(hosts[0] + path)


def test_a_slow_host_is_given_up(hosts, fetch, monkeypatch):
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.05)
    with pytest.raises(ImageError, match="not fetched within"):
        fetch(f"{hosts[0]}/slow")


def test_the_servers_own_files_cannot_be_named(fetch, tmp_path):
    for url in (tmp_path.as_uri(), str(tmp_path)):
        with pytest.raises(ImageError, match="must have a"):
            fetch(url)


@pytest.mark.parametrize("entry", ["https://example.com", "*.example.com", "example.com/a", "example.com:port"])
def test_a_mistyped_host_stops_the_start(entry):
    with pytest.raises(StartupError, match="HOST or HOST:PORT"):
        Fetcher(entry)
