"""Reads what a Xet client uploads, so that the loopback Hub can rebuild each file and check it.

The client cuts files into chunks, and sends the chunks in "xorbs". Then it sends a "shard", which gives each file's
sha256 and its ranges of chunks. The formats are described at https://huggingface.co/docs/xet.
Xet's own BLAKE3 hashes serve only as names here: the sha256 of the whole file covers the same bytes.
"""

import hashlib
import io
import struct

import lz4.frame
import numpy as np

_UNCOMPRESSED, _LZ4, _GROUPED_LZ4 = range(3)
_HAS_RANGE_HASHES, _HAS_SHA256 = 1 << 31, 1 << 30
_END_OF_FILES = b"\xff" * 32


class BadUpload(Exception):
    pass


def chunks_in(xorb):
    stream, chunks = io.BytesIO(xorb), []
    while stream.tell() < len(xorb):
        version, stored_size, scheme, size = _read(stream, "<B3sB3s")
        if version != 0 or scheme not in (_UNCOMPRESSED, _LZ4, _GROUPED_LZ4):
            raise BadUpload("A chunk has an unknown version or compression")
        (stored,) = _read(stream, f"{int.from_bytes(stored_size, 'little')}s")
        chunks.append(_decompress(stored, scheme))
        if len(chunks[-1]) != int.from_bytes(size, "little"):
            raise BadUpload("A chunk does not have the size in its header")
    return chunks


def files_in(shard, xorbs):
    """The content of each file, by its sha256. `xorbs` maps the names of the uploaded xorbs to their chunks."""
    stream, files = io.BytesIO(shard), {}
    if _read(stream, "<32xQ8x") != (2,):
        raise BadUpload("The shard has an unknown version")
    while True:
        name, flags, count = _read(stream, "<32sII8x")
        if name == _END_OF_FILES:
            return files
        if not (flags & _HAS_RANGE_HASHES and flags & _HAS_SHA256):
            raise BadUpload("A file lacks its range hashes or its sha256")
        content = b"".join(_read_range(stream, xorbs) for _ in range(count))
        (sha256,) = _read(stream, f"<{48 * count}x32s16x")  # after one hash for each range
        if hashlib.sha256(content).hexdigest() != _hex(sha256):
            raise BadUpload("A file does not match its sha256")
        files[_hex(sha256)] = content


def _read_range(stream, xorbs):
    name, size, start, end = _read(stream, "<32s4xIII")
    content = b"".join(xorbs.get(_hex(name), [])[start:end])
    if len(content) != size:
        raise BadUpload("A file needs chunks that were not uploaded")
    return content


def _decompress(stored, scheme):
    if scheme == _UNCOMPRESSED:
        return stored
    try:
        data = lz4.frame.decompress(stored)
    except RuntimeError as error:
        raise BadUpload(f"A chunk cannot be decompressed: {error}") from None
    if scheme == _LZ4:
        return data
    # The first bytes of all 4-byte words are stored together, then the second bytes, and so on.
    groups, chunk = io.BytesIO(data), np.empty(len(data), np.uint8)
    for position in range(4):
        chunk[position::4] = np.frombuffer(groups.read(len(range(position, len(data), 4))), np.uint8)
    return chunk.tobytes()


def _read(stream, layout):
    try:
        return struct.unpack(layout, stream.read(struct.calcsize(layout)))
    except struct.error:
        raise BadUpload("The upload is truncated") from None


def _hex(digest):
    """Xet stores a hash as four little-endian numbers."""
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", digest))
