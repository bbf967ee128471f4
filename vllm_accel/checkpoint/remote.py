"""A file on the Hugging Face Hub, read in parts.

It uses only the download address. The hub client's own file system also needs the listing calls,
which mirrors answer in part or not at all.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from vllm_accel.checkpoint.errors import Uninspectable

TIME_LIMIT_SECONDS = 15
MAX_WHOLE_BYTES = 16 << 20


class RemoteFile(io.RawIOBase):
    def __init__(self, name: str, file: str, commit: str, token: str | bool | None) -> None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        self._where, self._position = f"{name}/{file}", 0
        self._url = hf_hub_url(name, file, revision=commit)
        self._headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
        size = get_hf_file_metadata(self._url, token=token, timeout=TIME_LIMIT_SECONDS).size
        if size is None:
            raise Uninspectable(f"The hub does not tell the size of {self._where}.")
        self._size = size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._size)
        if start >= end:
            return 0
        with _get(self._url, self._headers | {"Range": f"bytes={start}-{end - 1}"}) as response:
            response.raise_for_status()
            whole = response.status_code != HTTPStatus.PARTIAL_CONTENT
            if whole and self._size > MAX_WHOLE_BYTES:
                raise Uninspectable(f"The hub does not send a part of {self._where}.")
            body = response.read() if hasattr(response, "read") else response.content
        data = body[start:end] if whole else body[: end - start]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[Any]:
    """With the body still unread. The client's session is httpx's or, in older ones, requests'."""
    from huggingface_hub import get_session

    session: Any = get_session()
    options = {"headers": headers, "timeout": TIME_LIMIT_SECONDS}
    if callable(session.stream):
        request = session.stream("GET", url, follow_redirects=True, **options)
    else:
        request = session.get(url, stream=True, **options)
    with request as response:
        yield response
