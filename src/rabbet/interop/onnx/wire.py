"""Finding the weights in a file without reading them.

Protobuf would hold the file's bytes, its own copy of each tensor, and a third to hand it over. So
the bytes of large initializers are cut out before it parses, and read straight into their arrays.
"""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from rabbet.base.errors import FormatError

LARGE = 1024  # bytes; a smaller tensor stays in the message, where shape inference can read it
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # fields of ModelProto, GraphProto and TensorProto
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class Span(NamedTuple):
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


class _Field(NamedTuple):
    number: int | None  # None unless it is delimited, as messages and bytes are
    whole: Span
    payload: Span


def skim(file: BinaryIO, size: int) -> tuple[bytes, dict[int, Span]]:
    """The model without its large initializers' bytes, and where those lie, by initializer."""
    spans: list[Span | None] = []
    parts = []
    for field in _fields(file, Span(0, size)):
        if field.number == _GRAPH:
            parts.append(_delimited(_GRAPH, b"".join(_graph_parts(file, field.payload, spans))))
        else:
            parts.append(_read(file, field.whole))
    return b"".join(parts), {n: span for n, span in enumerate(spans) if span is not None}


def _graph_parts(file: BinaryIO, graph: Span, spans: list[Span | None]) -> Iterator[bytes]:
    for field in _fields(file, graph):
        if field.number == _INITIALIZER:
            spans.append(None)
        if field.number != _INITIALIZER or field.payload.length < LARGE:
            yield _read(file, field.whole)
            continue
        header = []
        for inner in _fields(file, field.payload):
            if inner.number == _RAW_DATA:
                spans[-1] = inner.payload
            else:
                header.append(_read(file, inner.whole))
        yield _delimited(_INITIALIZER, b"".join(header))


def _fields(file: BinaryIO, message: Span) -> Iterator[_Field]:
    offset, end = message.offset, message.end
    while offset < end:
        head = _read(file, Span(offset, min(20, end - offset)))
        tag, used = _varint(head, 0, offset)
        kind, length = tag & 7, 0
        if kind == _DELIMITED:
            length, used = _varint(head, used, offset)
        elif kind == _VARINT:
            used = _varint(head, used, offset)[1]
        elif kind in _FIXED_WIDTHS:
            length = _FIXED_WIDTHS[kind]
        else:
            raise FormatError(f"it is not an ONNX model, or is damaged at byte {offset:,}")
        if offset + used + length > end:
            raise FormatError(
                f"it is truncated or is not an ONNX model: the field at byte {offset:,} claims "
                f"{length:,} bytes, and {end - offset - used:,} are left"
            )
        number = tag >> 3 if kind == _DELIMITED else None
        yield _Field(number, Span(offset, used + length), Span(offset + used, length))
        offset += used + length


def _varint(data: bytes, start: int, offset: int) -> tuple[int, int]:
    """A number, and the place after it."""
    number = 0
    for count, byte in enumerate(data[start : start + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, start + count + 1
    raise FormatError(f"it is not an ONNX model, or is truncated or damaged at byte {offset:,}")


def _delimited(number: int, payload: bytes) -> bytes:
    head, length = [number << 3 | _DELIMITED], len(payload)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + payload


def _read(file: BinaryIO, span: Span) -> bytes:
    file.seek(span.offset)
    return file.read(span.length)
