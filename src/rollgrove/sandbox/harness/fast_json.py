"""`json.dumps` and `json.loads`, from the C module behind them. `json` imports `re`, which takes longer than a test."""

import _json
from types import SimpleNamespace

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

_c_json: "Any" = _json
_scan = _c_json.make_scanner(
    SimpleNamespace(
        strict=True, object_hook=None, object_pairs_hook=None, parse_float=float, parse_int=int, parse_constant=float
    )
)
# The arguments are markers, default, encoder, indent, two separators, sort_keys, skipkeys and allow_nan.
_encode = _c_json.make_encoder(None, None, _json.encode_basestring_ascii, None, ": ", ", ", False, False, True)


def dumps(value: object) -> str:
    return "".join(_encode(value, 0))


def loads(data: bytes) -> "Any":
    try:
        return _scan(data.decode(), 0)[0]
    except StopIteration:
        raise ValueError("this is not JSON") from None
