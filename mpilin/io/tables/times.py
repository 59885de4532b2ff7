"""Parsing of dates, timestamps and durations from text to days. Dates count from 1970-01-01 UTC."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from mpilin.options.data import DATE_ORDERS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY = timedelta(days=1)
_TWO_DIGIT_YEAR_PIVOT = 1950  # 50 is 1950 and 49 is 2049, as on Windows
_MAX_TEXT_LENGTH = 80  # characters; no pattern is tried on longer text
_MAX_AMBIGUOUS_LENGTH = 7  # characters; 2011-12 may be a season, and 16:10 a ratio
_MAX_CATEGORY_LEVELS = 20  # a column with more distinct times than this is unlikely to be categorical

_MONTH_NAMES = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
    "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
    "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro dezembro",
    "januari februari maart april mei juni juli augustus september oktober november december",
)
_MONTHS = {
    name[:length]: month
    for names in _MONTH_NAMES
    for month, name in enumerate(names.split(), 1)
    for length in (3, 4, None)
    if name[:length] != "jui"  # June or July
} | {"mrz": 3, "mrt": 3}
_UTC_OFFSET_HOURS = {"": 0, "z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_UTC_OFFSET_HOURS |= {"est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_UNIT_SECONDS = {
    "weeks?|w": 604_800,
    "days?|d": 86_400,
    "hours?|hrs?|h": 3600,
    "minutes?|mins?|m": 60,
    "seconds?|secs?|s": 1,
    "ms": 1e-3,
}

_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:.*)?|(19|20)\d{6}(T\d{4}.*|\d{6})?")
_TIME_OF_DAY = re.compile(
    r"(?:^|[\sT_:])(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?(?:\s*(?P<half>[ap])\.?m\b\.?)?"
    r"\s*(?P<zone>[a-z]+(?:/[\w+-]+)*)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?:\s*[(\[].*[)\]])?",
    re.IGNORECASE,
)
_IGNORED_WORDS = re.compile(
    r"\b(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|(?<=\d)(st|nd|rd|th)\b|\b(of|at|de)\b", re.IGNORECASE
)
_YEAR_FIRST = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?|\d{4}[-/]\d\d|\d{4}年\d\d?月\d\d?日")
_YEAR_LAST = re.compile(r"\d\d?([-/]|\. ?)\d\d?\1\d{4}|\d\d?([-/])\d\d?\2\d\d|\d\d\.\d\d\.\d\d")
_MONTH_NAME_PATTERNS = {
    "dmy": re.compile(r"\d\d?[-/. ]*[a-zà-ü]+[-/., ]*'?(\d\d){1,2}"),
    "mdy": re.compile(r"[a-zà-ü]+[-/. ]+\d\d?[-/, ]+'?(\d\d){1,2}"),
    "ymd": re.compile(r"\d{4}[-/. ]*[a-zà-ü]+[-/. ]*\d\d?"),
    "my": re.compile(r"[a-zà-ü]+([-/., ]+\d{4}|-\d\d)|\d\d?[-/]\d{4}"),
}
_DURATION_COMPONENT = re.compile(rf"(\d+(?:\.\d+)?) ?({'|'.join(_UNIT_SECONDS)})(?![a-z])")
_DURATION = re.compile(
    rf"(?P<minus>-)?(?P<amounts>(?:{_DURATION_COMPONENT.pattern},? ?)*)\+?"
    r"(?:(?P<hours>\d+):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d(?:\.\d+)?))?"
)
_ISO_DURATION = re.compile(r"(-?)p(\d+[wd])?(?:t((?:[\d.]+[hms])+))?")


def _build_date(fields: list[str], order: str) -> date | None:
    field_by_letter = dict(zip(order, fields, strict=False))
    year = int(field_by_letter["y"])
    if len(field_by_letter["y"]) == 2:
        year = _TWO_DIGIT_YEAR_PIVOT + (year - _TWO_DIGIT_YEAR_PIVOT) % 100
    try:
        return date(
            year, _MONTHS.get(field_by_letter["m"]) or int(field_by_letter["m"]), int(field_by_letter.get("d", 1))
        )
    except ValueError:
        return None


@lru_cache(maxsize=1 << 16)
def _parse_dates_by_order(text: str) -> dict[str, date]:
    """Return the date in `text` for each date order in which it is valid. Most formats give one date for all."""
    text = _IGNORED_WORDS.sub("", text).strip(" ,.").lower()
    fields = re.findall(r"\d+|[a-zà-ü]+", text)
    if _YEAR_LAST.fullmatch(text):
        orders = DATE_ORDERS if all(len(field) == 2 for field in fields) else ("dmy", "mdy")
        return {order: day for order in orders if (day := _build_date(fields, order))}
    for order, pattern in (("ymd", _YEAR_FIRST), *_MONTH_NAME_PATTERNS.items()):
        if pattern.fullmatch(text) and (day := _build_date(fields, order)):
            return dict.fromkeys(DATE_ORDERS, day)
    return {}


def strip_time_of_day(text: str) -> str:
    """Replace the time of day in `text`, including any time zone, with a space."""
    return _TIME_OF_DAY.sub(" ", text, count=1) if ":" in text else text


def _parse_time_of_day(time_match: re.Match[str]) -> timedelta | None:
    hour = int(time_match["hour"])
    if hour > (12 if time_match["half"] else 23):
        return None
    if time_match["half"]:
        hour = hour % 12 + (12 if time_match["half"] in "pP" else 0)
    return timedelta(
        hours=hour, minutes=int(time_match["minute"]), seconds=float((time_match["second"] or "0").replace(",", "."))
    )


def _parse_utc_offset(time_match: re.Match[str], local_time: datetime) -> timedelta | None:
    if time_match["sign"]:
        offset = timedelta(hours=int(time_match["hours"]), minutes=int(time_match["minutes"] or 0))
        return -offset if time_match["sign"] == "-" else offset
    zone = time_match["zone"] or ""
    if zone.lower() in _UTC_OFFSET_HOURS:
        return timedelta(hours=_UTC_OFFSET_HOURS[zone.lower()])
    with suppress(ZoneInfoNotFoundError, ValueError, OSError):
        return ZoneInfo(zone).utcoffset(local_time.replace(tzinfo=None))
    return None


def _parse_duration(text: str) -> float | None:
    if iso_match := _ISO_DURATION.fullmatch(text):
        text = "".join(iso_match.groups(""))
    elif re.fullmatch(r"-?[\d.]+ ?[a-z]", text):  # 3d and 20s are more often names
        return None
    match = _DURATION.fullmatch(text)
    if not match or not (match["amounts"] or match["hours"]):
        return None
    unit_seconds = sum(
        float(amount) * seconds
        for amount, unit in _DURATION_COMPONENT.findall(match["amounts"])
        for unit_pattern, seconds in _UNIT_SECONDS.items()
        if re.fullmatch(unit_pattern, unit)
    )
    clock_seconds = (
        3600 * int(match["hours"]) + 60 * int(match["minutes"]) + float(match["seconds"]) if match["hours"] else 0
    )
    if match["minus"]:  # Python and pandas format a duration of -1 hour as "-1 days +23:00:00"
        unit_seconds, clock_seconds = -unit_seconds, clock_seconds if unit_seconds else -clock_seconds
    return (unit_seconds + clock_seconds) / _DAY.total_seconds()


def parse_time_candidates(text: str, order: str | None = None) -> set[float]:
    """Return the possible values of `text` in days: none if it is not a time, several if its order is ambiguous."""
    if len(text) > _MAX_TEXT_LENGTH:
        return set()
    if _ISO_TIMESTAMP.fullmatch(text):
        with suppress(ValueError):
            timestamp = datetime.fromisoformat(f"{text[:8]}T{text[8:]}" if text.isdigit() and text[8:] else text)
            return {((timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)) - _EPOCH) / _DAY}
    time_match = _TIME_OF_DAY.search(text)
    date_text = strip_time_of_day(text)
    days = [day for day_order, day in _parse_dates_by_order(date_text).items() if order in (None, day_order)]
    if not days and (duration := _parse_duration(text.lower())) is not None:
        return {duration}
    if not time_match:
        return {(day - _EPOCH.date()).days for day in days}
    if (time_of_day := _parse_time_of_day(time_match)) is None:
        return set()
    candidates = set()
    for day in days if date_text.strip() else [_EPOCH.date()]:
        midnight = datetime(day.year, day.month, day.day, tzinfo=UTC)
        if (utc_offset := _parse_utc_offset(time_match, midnight + time_of_day)) is not None:
            candidates.add((midnight - _EPOCH + time_of_day - utc_offset) / _DAY)
    return candidates


def _is_unambiguous_time(text: str) -> bool:
    return len(text) > _MAX_AMBIGUOUS_LENGTH and (":" in text or bool(_parse_dates_by_order(text)))


def is_time_column(cells: Collection[str]) -> bool:
    """Return whether the distinct non-missing `cells` are dates, timestamps or durations.

    Half of them must parse, which tolerates typos. If they could also be codes or numbers, all must parse.
    """
    times = [
        cell
        for cell in cells
        if parse_time_candidates(cell)
        or (len(cell) <= _MAX_TEXT_LENGTH and _parse_dates_by_order(strip_time_of_day(cell)))
    ]
    if any(map(_is_unambiguous_time, times)) or (
        len(times) > _MAX_CATEGORY_LEVELS and not any(map(str.isdigit, times))
    ):
        return 2 * len(times) >= len(cells)
    return len(times) == len(cells) > 2


def infer_date_order(batches: Iterable[Collection[str]]) -> str | None:
    """Return the only date order that fits a column's dates, or None. It stops reading `batches` once decided."""
    candidate_orders = set(DATE_ORDERS)
    depends_on_order = False
    for cells in batches:
        parsed_dates = [
            _parse_dates_by_order(text)
            for text in dict.fromkeys(strip_time_of_day(cell[:_MAX_TEXT_LENGTH]) for cell in cells)
        ]
        for dates in parsed_dates:
            # A date that fits no candidate is rejected later, when its row is parsed.
            candidate_orders = candidate_orders & set(dates) or candidate_orders
            depends_on_order |= 0 < len(dates) < len(DATE_ORDERS) or len(set(dates.values())) > 1
        ymd_dates = [dates["ymd"] for dates in parsed_dates if "ymd" in dates]
        if len({day.year for day in ymd_dates}) > len({day.day for day in ymd_dates}) + 1 and len(candidate_orders) > 1:
            # the fastest-changing field of 13/03/24, 14/03/24, 15/03/24 is not the year
            candidate_orders.discard("ymd")
        if not depends_on_order:
            return None
        if len(candidate_orders) == 1:
            return candidate_orders.pop()
    return None
