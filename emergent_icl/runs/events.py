"""A run's TensorBoard log: one event file, with an event for each evaluation."""

import contextlib
import io
import struct
import time
from collections.abc import Sequence

from google.protobuf.message import DecodeError

# Imported here, and not on first use, so that it cannot race TensorFlow's background import.
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from emergent_icl.runs.rows import Row
from emergent_icl.storage import files

_SUFFIX = ".icl"  # Tells our event files from any that a user's callback writes.
# A TFRecord is a header with the data's length and a checksum, the data, and another checksum.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4


class EventLog:
    """Writes the event file in a run's `tensorboard` folder."""

    def __init__(self, folder: files.Path) -> None:
        self._folder = folder
        self._path = self._new_path()

    def append(self, row: Row) -> None:
        """Adds an evaluation."""
        files.append(self._path, _encode(row, time.time()))

    def rewind(self, rows: Sequence[Row]) -> None:
        """Makes the log hold exactly `rows`, each with the time at which it was first logged."""
        paths = [path for path in files.children(self._folder) if path.suffix == _SUFFIX]
        contents = [path.read_bytes() for path in paths]
        times: dict[float, float] = {}
        for content in contents:
            times |= _wall_times(content)
        wanted = b"".join(_encode(row, times.get(row["step"], time.time())) for row in rows)
        if contents == [wanted]:
            self._path = paths[0]
            return
        # A running TensorBoard would not notice a replaced file, so this one gets a new name.
        self._path = self._new_path()
        if wanted:
            files.write(self._path, wanted)
        for path in paths:
            files.remove(path)

    def _new_path(self) -> files.Path:
        return self._folder / f"events.out.tfevents.{time.time():.6f}{_SUFFIX}"


def _encode(row: Row, wall_time: float) -> bytes:
    event = event_pb2.Event(wall_time=wall_time, step=row["step"])
    for tag, value in row.items():
        if tag != "step":
            event.summary.value.add(tag=tag, simple_value=value)
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


def _wall_times(content: bytes) -> dict[float, float]:
    """Returns the time of each step in an event file, up to the first damaged event."""
    times = {}
    offset = 0
    with contextlib.suppress(DecodeError):
        while offset + _HEADER.size < len(content):
            length, _ = _HEADER.unpack_from(content, offset)
            offset += _HEADER.size
            event = event_pb2.Event.FromString(content[offset : offset + length])
            times[event.step] = event.wall_time
            offset += length + _FOOTER_BYTES
    return times
