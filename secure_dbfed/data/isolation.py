"""Read Stata, SPSS and SAS files in another process, since a damaged one can crash ReadStat.

One worker serves all files. It gets a line of JSON, and answers with a length and an Arrow stream.
"""

import atexit
import faulthandler
import json
import os
import subprocess
import sys
import threading
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from secure_dbfed.data.calendars import Calendar
from secure_dbfed.data.statistical import read_statistical, unreadable
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError, SecureDbfedError, quoted

_READY, _LENGTH = b"ready", 8
_KEPT_UP_TO = 1_000_000  # bytes; after a larger file, the worker's memory is given back
_LEAST_SECONDS, _BYTES_A_SECOND = 60, 2000  # far slower than any whole file is read

_lock = threading.Lock()
_workers: dict[int, "subprocess.Popen[bytes]"] = {}  # by parent, so that a fork starts its own


def read_isolated(path: Path, encoding: str | None) -> Table:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
    seconds = _LEAST_SECONDS + size / _BYTES_A_SECOND
    request = json.dumps([str(Path.cwd()), str(path), encoding, seconds]).encode() + b"\n"
    answer = None
    with _lock:
        # An earlier file may have harmed the worker, so only a fresh one's death counts.
        for _ in range(1 + (os.getpid() in _workers)):
            try:
                answer = _ask(request)
            finally:
                if answer is None or size > _KEPT_UP_TO:
                    _stop()
            if answer is not None:
                return _unpacked(path, answer)
    raise unreadable(path, "its reader crashed, hung or ran out of memory")


def _ask(request: bytes) -> bytes | None:
    worker: Any = _workers.get(os.getpid()) or _start()
    with suppress(OSError):
        worker.stdin.write(request)
        worker.stdin.flush()
        length = int.from_bytes(worker.stdout.read(_LENGTH))
        if len(answer := worker.stdout.read(length)) == length > 0:
            return bytes(answer)
    return None


def _start() -> Any:
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    worker: Any = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": paths},
    )
    _workers[os.getpid()] = worker
    if _READY not in map(bytes.strip, worker.stdout):
        raise SecureDbfedError(
            "The reader of Stata, SPSS and SAS files did not start. To see why, run "
            f"{quoted(sys.executable)} -m {__name__}"
        )
    return worker


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with suppress(OSError), worker:
            worker.kill()


def _packed(table: Table) -> pa.Table:
    cells = table.columns.values()
    columns = [pa.DictionaryArray.from_arrays(one.codes, one.texts) for one in cells]
    facts = {
        "typed": [one.typed for one in cells],
        "notes": table.notes,
        "calendars": table.calendars,
    }
    return pa.table(columns, list(table.header.values()), metadata={"facts": json.dumps(facts)})


def _unpacked(path: Path, answer: bytes) -> Table:
    batches = pa.ipc.open_stream(answer)
    facts = json.loads(batches.schema.metadata[b"facts"])
    if "refusal" in facts:
        raise (UnicodeError if facts["of_encoding"] else InputError)(facts["refusal"])
    (batch,) = batches
    batch.validate(full=True)
    columns = [
        Cells(column.dictionary, np.array(column.indices), typed)
        for column, typed in zip(batch.columns, facts["typed"], strict=True)
    ]
    table = Table.of(str(path), batch.schema.names, columns, np.arange(len(batch)) + 1)
    calendars = {key: Calendar(*fields) for key, fields in facts["calendars"].items()}
    return replace(table, notes=facts["notes"], calendars=calendars)


def _answer(folder: str, path: Path, encoding: str | None) -> pa.Table:
    refusal: Exception
    try:
        with chdir(folder):
            return _packed(read_statistical(path, encoding))
    except (InputError, UnicodeError) as error:
        refusal = error
    except Exception as error:  # damage comes out of pyreadstat as any kind of error
        refusal = unreadable(path, str(error) or type(error).__name__)
    facts = {"refusal": str(refusal), "of_encoding": isinstance(refusal, UnicodeError)}
    return pa.table({}, metadata={"facts": json.dumps(facts)})


def _serve() -> None:
    import pyreadstat  # noqa: F401  (a broken installation must not pass for a damaged file)

    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # whatever a library prints stays out of the answers
        answers.write(b"\n" + _READY + b"\n")
        answers.flush()
        for request in sys.stdin.buffer:
            folder, path, encoding, seconds = json.loads(request)
            faulthandler.dump_traceback_later(seconds, exit=True)  # even inside a loop in C
            table, sink = _answer(folder, Path(path), encoding), pa.BufferOutputStream()
            faulthandler.cancel_dump_traceback_later()
            with pa.ipc.new_stream(sink, table.schema) as stream:
                stream.write_table(table)
            answer = sink.getvalue()
            answers.writelines([len(answer).to_bytes(_LENGTH), answer])
            answers.flush()


if __name__ == "__main__":
    _serve()
