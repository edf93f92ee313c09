"""Counts in messages."""

from typing import SupportsInt


def counted(number: SupportsInt, noun: str) -> str:
    """`1 row`, or `1,024 rows`."""
    return f"{int(number):,} {noun}{'' if int(number) == 1 else 's'}"
