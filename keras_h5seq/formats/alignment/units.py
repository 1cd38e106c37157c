"""Units as the CF conventions write them, in a form that is equal for all spellings of one."""

from __future__ import annotations

import collections
import re

# A symbol with its power, as in "m2", "s-1", "s^-1" and "s**-1", after a slash if it divides.
_FACTOR = re.compile(r"\s*(/|per\s)?[\s.*·]*(1(?![\d.e])|[^\s\d.*·/^()+-]+)(?:\*\*|\^)?([-+]?\d+)?")
_DEGREES = re.compile(r"(?i)(?:°|deg(?:rees?)?)[ _]?(?=[a-z]+\b)")
_NAMES_BY_SYMBOL = {
    "1": ("dimensionless", "unitless", "none", "fraction"),
    "%": ("percent",),
    "K": ("kelvin", "degk", "degkelvin"),
    "degC": ("celsius", "degc", "degcelsius"),
    "degF": ("fahrenheit", "degf", "degfahrenheit"),
    "degN": ("degn", "degnorth"),
    "degE": ("dege", "degeast"),
    "deg": ("degree", "°"),
    "m": ("meter", "metre"),
    "mm": ("millimeter", "millimetre"),
    "cm": ("centimeter", "centimetre"),
    "km": ("kilometer", "kilometre"),
    "s": ("sec", "second"),
    "min": ("minute",),
    "h": ("hr", "hour"),
    "d": ("day",),
    "g": ("gram",),
    "kg": ("kilogram",),
    "Pa": ("pascal",),
    "hPa": ("hectopascal", "mb", "mbar", "millibar"),
    "W": ("watt",),
    "J": ("joule",),
    "V": ("volt",),
}
_SYMBOLS = {name: symbol for symbol, names in _NAMES_BY_SYMBOL.items() for name in names}
# Midnight, and the zone that is meant anyway, add nothing to a date.
_MIDNIGHT = re.compile(r"(?i)[ T]0?0:0?0(:0?0(\.0+)?)? ?(Z|UTC|GMT)?$")


def canonical_units(text: str) -> str:
    """Such as "m1 s-1" for "m/s", "m s**-1" and "meters per second". Other text stays as it is."""
    text = " ".join(text.split())
    step, since, origin = text.partition(" since ")
    if since:
        date = re.sub(r"(?<=-)0(?=\d)", "", _MIDNIGHT.sub("", origin))
        return f"{canonical_units(step)} since {date}"
    rest = _DEGREES.sub("deg", text)
    powers: collections.Counter[str] = collections.Counter()
    position = 0
    while position < len(rest):
        factor = _FACTOR.match(rest, position)
        if factor is None:
            return text
        divides, name, power = factor.groups()
        powers[_symbol_of(name)] += int(power or 1) * (-1 if divides else 1)
        position = factor.end()
    del powers["1"]
    return " ".join(f"{symbol}{power}" for symbol, power in sorted(powers.items()) if power)


def _symbol_of(name: str) -> str:
    word = name.casefold()
    return _SYMBOLS.get(word) or _SYMBOLS.get(word.removesuffix("s"), name)
