"""JSON Schema's string formats, as patterns for a whole string. Any other format is a note."""

_HEX = "[0-9a-fA-F]"

# RFC 3339, without leap seconds, which most parsers refuse.
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_FOURS = "0[48]|[2468][048]|[13579][26]"
_DATE = f"(?:[0-9]{{4}}-(?:{_DAY})|(?:[0-9]{{2}}(?:{_FOURS})|(?:{_FOURS})00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_CLOCK})"

# ISO 8601, as pydantic and zod write it: any of the units, in order, and seconds with a fraction.
_SECONDS = r"[0-9]+(?:\.[0-9]+)?S"
_MINUTES = f"(?:[0-9]+M(?:{_SECONDS})?|{_SECONDS})"
_HOURS = f"T(?:[0-9]+H{_MINUTES}?|{_MINUTES})"
_MONTHS = "(?:[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_DURATION = f"P(?:(?:[0-9]+Y{_MONTHS}?|{_MONTHS})(?:{_HOURS})?|{_HOURS}|[0-9]+W)"

_OCTET = "(?:[1-9]?[0-9]|1[0-9]{2}|2[0-4][0-9]|25[0-5])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _groups(least: int, most: int) -> str:
    """So many of an IPv6 address's groups, each with a colon after it."""
    return f"(?:{_HEX}{{1,4}}:){{{least},{most}}}"


def _ipv6() -> str:
    """RFC 3986's rule: eight groups, or "::" for some of them. The last two may be IPv4."""
    last = f"{_HEX}{{1,4}}"
    last_two = f"(?:{last}:{last}|{_IPV4})"
    tails = ["", last, *(_groups(count, count) + last_two for count in range(6))]
    forms = [_groups(6, 6) + last_two]
    for count, tail in enumerate(tails):
        head = f"(?:{_groups(1, 7 - count)}|:)" if count < 7 else ":"
        forms.append(f"{head}:{tail}")
    return f"(?:{'|'.join(forms)})"


def _uri_text(also: str) -> str:
    return f"(?:[a-zA-Z0-9._~!$&'()*+,;={also}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"(?:{_uri_text(':')}*@)?(?:\[{_ipv6()}\]|{_uri_text('')}*)(?::[0-9]*)?"
_PATH = f"{_uri_text(':@/')}*"
_QUERY = f"{_uri_text(':@/?')}*"
_LOCATION = f"(?://{_AUTHORITY}(?:/{_PATH})?|/?(?:{_uri_text(':@')}{_PATH})?)"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": rf"{_WORD}(?:\.{_WORD})*@(?:{_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_LOCATION}(?:\?{_QUERY})?(?:#{_QUERY})?",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
