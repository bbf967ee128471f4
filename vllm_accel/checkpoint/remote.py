"""Requests to the Hugging Face Hub, and a file there that is read in parts.

A file uses only the download address. The hub client's own file system also needs the listing
calls, which mirrors answer in part or not at all. Its reader of safetensors headers takes the whole
file from a mirror that ignores ranges.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from fsspec.spec import AbstractBufferedFile
from huggingface_hub import hf_hub_url, utils

from vllm_accel.checkpoint.errors import Uninspectable, Unreachable

READ_AHEAD_BYTES = 1 << 16
MAX_WHOLE_BYTES = 16 << 20
EMPTY = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE  # The file has no first byte.
PATIENCE = {
    "timeout": 15,
    "max_retries": 3,
    "retry_on_status_codes": (429, 500, 502, 503, 504),
    "retry_on_exceptions": (),  # With no network, the cache should answer at once.
}


class RemoteFile(AbstractBufferedFile):
    def __init__(self, name: str, file: str, commit: str, token: str | bool | None) -> None:
        self._url, self._token = hf_hub_url(name, file, revision=commit), token
        self._failure: Exception | None = None
        # Not by the client's get_hf_file_metadata, which gives up at the first 429.
        with get(self._url, token, Range="bytes=0-0") as response:
            partial = response.status_code == HTTPStatus.PARTIAL_CONTENT
            stated = response.headers.get("Content-Range" if partial else "Content-Length", "")
        size = "0" if response.status_code == EMPTY else stated.rpartition("/")[2]
        if not size.isdecimal():
            raise Uninspectable(f"The hub does not tell the size of {name}/{file}.")
        super().__init__(None, f"{name}/{file}", block_size=READ_AHEAD_BYTES, size=int(size))

    def __exit__(self, *_: object) -> None:
        """zipfile and torch take a failed read for a damaged file, so it overrules them."""
        if self._failure:
            raise self._failure

    def _fetch_range(self, start: int, end: int) -> bytes:
        try:
            with get(self._url, self._token, Range=f"bytes={start}-{end - 1}") as response:
                whole = response.status_code != HTTPStatus.PARTIAL_CONTENT
                if whole and self.size > MAX_WHOLE_BYTES:
                    raise Uninspectable(f"The hub does not send a part of {self.path}.")
                data = body(response)
            if len(data) != (self.size if whole else end - start):
                raise Unreachable(f"The hub sent other bytes than those of {self.path}. Try again.")
        except Exception as error:
            self._failure = error
            raise
        return data[start:end] if whole else data


@contextmanager
def get(url: str, token: str | bool | None, **headers: str) -> Iterator[Any]:
    """Request a URL, and leave the body unread. The response is httpx's, or else requests'."""
    client: Any = utils
    headers |= client.build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
    if hasattr(client, "http_stream_backoff"):
        request = client.http_stream_backoff("GET", url, headers=headers, **PATIENCE)
    else:
        request = client.http_backoff("GET", url, headers=headers, stream=True, **PATIENCE)
    with request as response:
        if response.status_code != EMPTY:
            client.hf_raise_for_status(response)
        yield response


def body(response: Any) -> bytes:
    return response.read() if hasattr(response, "read") else response.content
