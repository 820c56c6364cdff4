"""Durations and amounts as people read them."""


def format_seconds(seconds: float) -> str:
    """A short duration.

    >>> [format_seconds(s) for s in (0.0123, 2.5, 61, 7260)]
    ['12 ms', '2.5 s', '1 min 1 s', '2 h 1 min']
    """
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    if seconds == float("inf"):
        return "no limit"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60} h {minutes % 60} min"


def format_amount(amount: float, unit: str) -> str:
    """A count with its unit.

    >>> format_amount(3_900_000, "bytes"), format_amount(2003, "files"), format_amount(0.25, "files")
    ('3.7 MiB', '2,003 files', '0.25 files')
    """
    if unit == "bytes":
        for power, name in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
            if amount >= 2**power:
                return f"{amount / 2**power:.1f} {name}"
    if amount < 10:
        return f"{amount:.2g} {unit}"
    return f"{amount:,.0f} {unit}"
