"""Arrow's S3 client as an fsspec file system. Importing this needs the `s3` extra.

It serves where s3fs is not installed, which the extra leaves out because it holds botocore to a few versions.
"""

import os
from typing import Any

from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow.fs import S3FileSystem


class ArrowS3(ArrowFSWrapper):  # type: ignore[misc]
    cachable = False
    fsid = "s3"
    """The base class looks for the host of an HDFS."""

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        """The base class cannot count from the end, where a sharded Zarr array has its index."""
        with self.fs.open_input_file(self._strip_protocol(path)) as file:
            span = range(file.size())[start:end]
            return bytes(file.read_at(len(span), span.start))


def connect() -> ArrowS3:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return ArrowS3(S3FileSystem(endpoint_override=endpoint))
