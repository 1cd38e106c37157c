"""URLs that keep their secrets out of sight."""

from __future__ import annotations

import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from keras_h5seq.io.cache_paths import digest_of

if TYPE_CHECKING:
    from yarl import URL

_SCHEME = re.compile(r"[a-zA-Z][\w+.:-]+://")
_USER = re.compile(r"(?<=://)[^/]*@")
# The storage options that say which server is meant.
_ADDRESSING = ("endpoint_url", "account_name", "host", "port")
_SIGNATURE = re.compile(r"(?i)(x-amz-|x-goog-)?signature|sig")
# The parameters beside a signature, which change from run to run while the object stays the same.
_SIGNING = re.compile(
    r"(?i)x-amz-.*|x-goog-.*|signature|expires|awsaccesskeyid|googleaccessid|key-pair-id|policy"
    r"|sig|s[eptv]|sk[a-z]+"
)


class Url(str):
    """A URL whose text has no user part and no query, so that it is safe in any message or name.

    Attributes:
        key: Tells this object from others, and gives no secret away.
    """

    _whole: str
    _options: dict[str, Any]
    key: str

    @staticmethod
    def of(whole: str, options: Mapping[str, Any] | None) -> Url:
        address, query = split_query(whole)
        url = Url(_USER.sub("", address))
        url._whole = whole
        url._options = dict(options or {})
        parts = [(part.partition("=")[0], part) for part in query.split("&")]
        is_signed = any(_SIGNATURE.fullmatch(name) for name, _ in parts)
        kept = [part for name, part in parts if not (is_signed and _SIGNING.fullmatch(name))]
        # The user part names the container in Azure. Its password is no part of the object's name.
        user = [found.partition(":")[0] for found in _USER.findall(address)]
        settings = {**(url._options.get("client_kwargs") or {}), **url._options}
        url.key = digest_of((str(url), user, kept, [settings.get(name) for name in _ADDRESSING]))
        return url

    @property
    def is_http(self) -> bool:
        return self.lower().startswith(("http://", "https://"))

    @property
    def is_s3(self) -> bool:
        return self.startswith(("s3://", "s3a://"))

    @property
    def server(self) -> str:
        return "/".join(self.split("/", 3)[:3])

    def revealed(self) -> tuple[str, dict[str, Any]]:
        """The whole URL and its storage options, for fsspec alone."""
        return self._whole, self._options

    def scrubbed(self, text: str) -> str:
        """`text`, from a library or a server, without any of the secrets."""
        address, query = split_query(self._whole)
        secrets = []
        if user := _USER.search(address):
            secrets += re.split("[:@]", user[0])
        secrets += re.split("[&=]", query)
        secrets += _texts_in(self._options)
        text = _USER.sub("", text)
        text = re.sub(r"\?[^\s'\"]+", "", text)
        for secret in sorted(secrets, key=len, reverse=True):
            for form in {secret, urllib.parse.unquote(secret), urllib.parse.quote(secret, "")}:
                if len(form) > 3:  # a shorter one would match ordinary words
                    text = text.replace(form, "***")
        return text


def address_of(whole: str) -> URL:
    """A web address with only what must be quoted, since a signature covers its very spelling."""
    import yarl

    origin = re.match(r"[^/]*//[^/?#]*", whole)
    assert origin is not None
    rest = re.sub(r"%(?![0-9a-fA-F]{2})", "%25", whole[origin.end() :])
    quoted = origin[0] + urllib.parse.quote(rest, "%/:?#[]@!$&'()*+,;=")
    return yarl.URL(quoted, encoded=origin[0].isascii())


def is_url(name: str) -> bool:
    return bool(_SCHEME.match(name))


def split_query(whole: str) -> tuple[str, str]:
    """A URL's address and its query.

    On the web, a `?` starts the query. Elsewhere it is a wildcard, unless a `name=` follows.
    """
    address, _, query = whole.partition("?")
    if whole.lower().startswith("http") or re.match(r"[\w-]+=", query):
        return address, query
    return whole, ""


def _texts_in(options: object) -> Iterator[str]:
    """Each string in nested storage options, and each of its words."""
    if isinstance(options, str):
        yield options
        yield from options.split()
    elif isinstance(options, Mapping):
        yield from _texts_in(list(options.values()))
    elif isinstance(options, list | tuple):
        for option in options:
            yield from _texts_in(option)
