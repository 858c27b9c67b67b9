"""The ways in which people name a model on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote

from dunnock.formats.safetensors_file import stays_inside

_NAME = r"\w[\w.-]{0,95}"
_REPO = rf"(?P<repo>({_NAME}/)?{_NAME})"  # the oldest repositories, such as gpt2, have no owner
_HOST = re.compile(r"(https?://)?(www\.)?(huggingface|hf)\.co/|hf://(models/)?", re.IGNORECASE)
_ID = re.compile(
    rf"{_REPO}(@(?P<revision>[^:@]+))?(:(?P<selector>[^:@]+))?(@(?P<late_revision>[^:@]+))?",
    re.ASCII,
)
# What follows the host in the address of one of a repository's pages or files.
_PAGE = re.compile(
    rf"{_REPO}/((tree|blob|resolve|raw|commits?)/(?P<revision>refs/pr/\d+|[^/]+)(/(?P<path>.+))?"
    r"|discussions(/.*)?)",
    re.ASCII,
)
# Large GGUF files lie in a folder for each type.
_TYPE_FOLDER = re.compile(r"[\w.-]*(q[1-8]_|f16|f32|fp4)\w*", re.IGNORECASE)


@dataclass(frozen=True)
class HubSource:
    repo: str
    revision: str = "main"
    selector: str | None = None  # a GGUF file's name or type

    @staticmethod
    def parse(text: str) -> "HubSource | None":
        host = _HOST.match(text)
        source = _from_address(text[host.end() :]) if host else _from_id(text)
        return source if source and stays_inside(source.revision) else None

    @property
    def cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"models--{self.repo.replace('/', '--')}"


def _from_id(text: str) -> HubSource | None:
    match = _ID.fullmatch(text)
    if not match or (match["revision"] and match["late_revision"]):
        return None
    if text == match["repo"] and text.lower().endswith((".gguf", ".safetensors")):
        return None  # a mistyped path, such as models/small.gguf
    selector = match["selector"]
    if selector and (selector[0] in "/\\" or len(match["repo"]) == 1):
        return None  # another host's address, or a path on a Windows drive
    revision = match["revision"] or match["late_revision"] or "main"
    return HubSource(match["repo"], revision, None if selector == "latest" else selector)


def _from_address(rest: str) -> HubSource | None:
    path, _, query = rest.partition("#")[0].partition("?")
    path = path.rstrip("/")
    shown = parse_qs(query).get("show_file_info", [""])[0]  # the file whose details are open
    if not (page := _PAGE.fullmatch(path)):
        return _from_id(f"{path}:{shown}" if shown.lower().endswith(".gguf") else path)
    name = shown or unquote(page["path"] or "")
    is_gguf = name.lower().endswith(".gguf")
    is_type = "/tree/" in path and _TYPE_FOLDER.fullmatch(name)
    selector = name if is_gguf or is_type else None
    return HubSource(page["repo"], unquote(page["revision"] or "main"), selector)
