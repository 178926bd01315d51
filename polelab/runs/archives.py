"""Read zip archives and reports through a Path-like interface. Nothing is extracted to disk."""

import base64
import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from polelab.errors import LabError

MAX_REPORT_BYTES = 300_000_000
MAX_ZIP_MEMBERS = 200_000  # enough for a whole lab with its rl_env
_UTF8_NAME_FLAG = 0x800  # in ZipInfo.flag_bits
_UNIX_SYSTEM = 3  # in ZipInfo.create_system


class ZipMember:
    """A file or directory in a zip archive, with the subset of Path's methods that the lab uses."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive = archive
        self.name = name
        self.info: zipfile.ZipInfo | None = None
        self.children: dict[str, ZipMember] | None = None

    def __truediv__(self, path: str) -> ZipMember:
        name, _, rest = path.partition("/")
        child = (self.children or {}).get(name) or ZipMember(self.archive, name)
        return child / rest if rest else child

    def is_file(self) -> bool:
        return self.info is not None

    def is_dir(self) -> bool:
        return self.children is not None

    def iterdir(self) -> Iterator[ZipMember]:
        return iter((self.children or {}).values())

    def open(self, mode: str = "rb") -> IO[bytes]:
        return self.archive.open(self.info or self.name)


type ReadablePath = Path | ZipMember


def open_zip(file: IO[bytes], windows_encoding: str = "gbk") -> ZipMember:
    """Return the root directory of the zip archive in `file`.

    Args:
        file: A seekable binary file.
        windows_encoding: The code page of the names that Windows wrote without the UTF-8 flag.

    Raises:
        LabError: The archive has more than MAX_ZIP_MEMBERS members.
    """
    archive = zipfile.ZipFile(file)
    if len(archive.filelist) > MAX_ZIP_MEMBERS:
        raise LabError(f"it holds over {MAX_ZIP_MEMBERS:,} files", code="too_many_zip_members")
    root = ZipMember(archive, "")
    root.children = {}
    for info in archive.infolist():
        name = info.orig_filename
        if not info.flag_bits & _UTF8_NAME_FLAG:
            encoding = "utf-8" if info.create_system == _UNIX_SYSTEM else windows_encoding
            name = name.encode("cp437").decode(encoding, "replace")
        parts = name.replace("\\", "/").split("/")  # PowerShell 5.1 writes backslashes
        member = root
        for part in parts:
            if part not in ("", "."):
                member.children = member.children or {}
                member = member.children.setdefault(part, ZipMember(archive, part))
        if parts[-1]:
            member.info = info
        else:
            member.children = member.children or {}
    return root


def read_with_limit(path: ReadablePath, max_bytes: int) -> bytes:
    """Return the content of `path`. Raise LabError if it exceeds `max_bytes`.

    The bytes are counted as they are read, because the sizes in a zip's headers may be false.
    """
    with path.open("rb") as file:
        content = bytearray()
        while len(content) <= max_bytes and (chunk := file.read(1 << 20)):
            content += chunk
    if len(content) > max_bytes:
        raise LabError(f"{path.name} is over the limit of {max_bytes // 10**6} MB.", code="file_too_large")
    return bytes(content)


def create_zip(files: Mapping[str, bytes]) -> bytes:
    """Return a compressed zip archive of `files`, which maps names to contents."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def open_report_zip(html: bytes) -> ZipMember:
    """Return the root of the zip archive of runs that a report embeds in its download link.

    Raises:
        LabError: `html` is empty, is not a report, has no archive, or is damaged.
    """
    html = html.replace(b"\0", b"")  # the link is ASCII, so this reads UTF-16 too
    _, link_prefix, remainder = html.rpartition(b'"data:application/zip;base64,')
    is_report = b"Content-Security-Policy" in html[:9_999] or b"<h1>CartPole" in html
    if not html:
        raise LabError("it is empty", code="empty_file")
    if not link_prefix and not is_report:
        raise LabError("it is not a report of this lab, a run directory or a .zip file", code="not_a_report")
    if not link_prefix and b"</html>" in html[-999:]:
        raise LabError(
            "the report has no run inside: it is from version 1.0, or another program has saved "
            "it again. `python -m polelab report` regenerates it",
            code="report_without_run",
        )
    encoded_zip = remainder.partition(b'"')[0] if link_prefix else b""
    try:
        return open_zip(io.BytesIO(base64.b64decode(encoded_zip)))
    except ValueError, zipfile.BadZipFile:
        raise LabError("the report is damaged or cut short", code="damaged_report") from None
