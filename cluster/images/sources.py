"""Gets an image file's bytes: from a `data:` URL, or from a host that the operator has listed."""

import asyncio
import binascii
from urllib.parse import unquote_to_bytes

import httpx

from cluster.images.decoding import ImageError
from engine_core.errors import StartupError

MAX_FILE_BYTES = 12 * 2**20
"""In base64, this is the largest body."""
MAX_REDIRECTS = 5
FETCH_SECONDS = 10.0

_DEFAULT_PORTS = {"http": 80, "https": 443}
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: bytes) -> bytes:
    """The media type is ignored, since it is often wrong. Base64 may have line breaks, and lack its padding."""
    header, _, payload = url.partition(b",")
    if not header.lower().endswith(b";base64"):
        raise ImageError("has a `data:` URL that does not start like `data:image/png;base64,`")
    try:
        return binascii.a2b_base64(unquote_to_bytes(payload).translate(_FROM_URL_SAFE) + b"==")
    except binascii.Error:
        raise ImageError("is not valid base64") from None


class Fetcher:
    def __init__(self, domains: str | None) -> None:
        """`domains` has HOST or HOST:PORT entries, with commas between. A host alone means the scheme's own port."""
        self._allowed = {_address(entry) for entry in (domains or "").replace(",", " ").split()}
        self._tls = httpx.create_ssl_context() if self._allowed else True

    async def fetch(self, url: str) -> bytes:
        if not self._allowed:
            raise ImageError("must be a `data:` URL, since this server was given no --allowed-media-domains")
        try:
            # A client for each fetch, so that no cookie passes from one caller to another.
            async with asyncio.timeout(FETCH_SECONDS), httpx.AsyncClient(verify=self._tls, trust_env=False) as client:
                return await self._follow(client, httpx.URL(url))
        except (TimeoutError, httpx.TimeoutException):
            raise ImageError(f"was not fetched within {FETCH_SECONDS:g} s") from None
        except (httpx.InvalidURL, UnicodeError):
            raise ImageError("has a URL that is not valid") from None
        except httpx.HTTPError as error:
            raise ImageError(f"could not be fetched: {type(error).__name__}") from None

    async def _follow(self, client: httpx.AsyncClient, url: httpx.URL) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            self._check(url)
            async with client.stream("GET", url, headers={"accept-encoding": "identity"}) as response:
                if response.next_request is None:
                    return await _read(response)
                url = response.next_request.url
        raise ImageError(f"was redirected more than {MAX_REDIRECTS} times")

    def _check(self, url: httpx.URL) -> None:
        if url.scheme not in _DEFAULT_PORTS:
            raise ImageError("must have a `data:`, `http:` or `https:` URL")
        ports = {None, _DEFAULT_PORTS[url.scheme]} if url.port is None else {url.port}
        if not any((url.host, port) in self._allowed for port in ports):
            raise ImageError(f"is at {url.netloc.decode()[:100]!r}, which is not in --allowed-media-domains")


def _address(entry: str) -> tuple[str, int | None]:
    try:
        url = httpx.URL(f"//{entry}")
        if url.host and url.raw_path == b"/" and not set(entry) & set("/*@#"):
            return url.host, url.port
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise StartupError(f"Invalid --allowed-media-domains: Expected HOST or HOST:PORT, got {entry!r}.")


async def _read(response: httpx.Response) -> bytes:
    if not response.is_success:
        raise ImageError(f"could not be fetched: its host answered {response.status_code}")
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > MAX_FILE_BYTES:
            raise ImageError(f"is over the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return bytes(data)
