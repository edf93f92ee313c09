"""Files that are plainly not tables, and what they are instead."""

import re
from pathlib import Path

from svdstack.errors import InputError

_DOWNLOAD_AGAIN = "The download may have needed a login, or a link to the raw file."
_EXPORT = "Save its table as CSV or Parquet."
_FEATURES = "which does not say which features are the users. Save it as user,item,rating."
_KINDS = {
    rb"(?is)(<!--.*?-->\s*)?<(!doctype html|html|head|body|script|meta)\b": (
        f"a web page (HTML), not a table. {_DOWNLOAD_AGAIN}"
    ),
    rb"<\?xml\b": f"XML, not a table. {_DOWNLOAD_AGAIN}",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch that with git lfs pull.",
    rb"(/annex/objects/|(\.\./)*\.git/annex/)": "a git-annex pointer, not the data.",
    rb"(?i)(error:? )?[45]\d\d:? (not found|forbidden|unauthorized|bad |internal |service )": (
        f"a web server's error message, not a table. {_DOWNLOAD_AGAIN}"
    ),
    rb"%PDF-": "a PDF document, not a table.",
    rb"\{\\rtf": "a rich text document. Save it as plain text.",
    rb"\x89PNG|\xff\xd8\xff": "a picture, not a table.",
    rb"\x1f\x8b": "packed with gzip. End its name in .gz, or unpack it.",
    rb"BZh\d1AY": "packed with bzip2. End its name in .bz2, or unpack it.",
    rb"\xfd7zXZ": "packed with xz. End its name in .xz, or unpack it.",
    rb"PK\x03\x04": "a zip archive. End its name in .zip, .xlsx or .npz, whichever it is.",
    rb"(?s)7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd|.{257}ustar[\0 ]{2}|.{257}ustar\0": (
        "an archive of a kind that is not read. Unpack it first."
    ),
    rb"PAR1\x15": "a Parquet file. Unpack it if it is packed, and end its name in .parquet.",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office document. Save it as CSV or .xlsx.",
    rb"\x80[\x02-\x05]": f"a Python pickle, which is never opened. {_EXPORT}",
    rb"\x93NUMPY": f"a NumPy array. {_EXPORT}",
    rb"SQLite format 3": f"an SQLite database. {_EXPORT}",
    rb"\x89HDF|MATLAB \d\.\d MAT": f"an HDF5 or MATLAB file. {_EXPORT}",
    rb"ARROW1\0": f"an Arrow or Feather file. {_EXPORT}",
    rb"(#.*\n)*[-+]?[\d.]+([ \t,;]+(qid:|\d+:){1,2}[-\d.e]+){2,}[ \t\r]*(#|\n|$)": (
        f"in the libFM, libFFM or SVMlight format, {_FEATURES}"
    ),
    rb"[-+]?[\d.]+ [^|\n]*\|[a-z]\w* [^|\n]+ \|[a-z]": f"in Vowpal Wabbit's format, {_FEATURES}",
    rb"\{\s*u?'[^'\n]*'\s*:": f"Python dictionaries, not JSON, which has double quotes. {_EXPORT}",
}


def refuse_impostor(path: Path, opening: bytes) -> None:
    start = opening.removeprefix(b"\xef\xbb\xbf").lstrip()
    for signature, what in _KINDS.items():
        if re.match(signature, start):
            raise InputError(f"{path} is {what}")
