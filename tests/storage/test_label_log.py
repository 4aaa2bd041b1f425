import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lookalike.errors import LookalikeError
from lookalike.storage.cache import LABEL_EDITS
from lookalike.storage.label_log import LabelLog

WRITER = """
import pathlib, sys
from lookalike.storage.label_log import LabelLog
log = LabelLog(pathlib.Path(sys.argv[1]))
print(flush=True)
for _ in range(20):
    log.add(lambda: {"a": str(int(log.labels().get("a", 0)) + 1)})
"""


def test_the_last_edit_that_stands_counts(tmp_path):
    log, reader = LabelLog(tmp_path), LabelLog(tmp_path)
    assert reader.labels() == {} and not list(tmp_path.iterdir())
    first, second, _ = (log.add(own.copy) for own in ({"a": "x", "b": "x"}, {"b": "y"}, {"c": "z"}))
    assert reader.labels() == {"a": "x", "b": "y", "c": "z"}
    with pytest.raises(LookalikeError, match="Undo that first"):
        log.undo(first.number)
    assert log.undo(second.number) == second
    assert reader.labels() == {"a": "x", "b": "x", "c": "z"}
    assert [log.undo().number, log.undo().number] == [3, 1] and reader.labels() == {}
    with pytest.raises(LookalikeError, match="no such edit"):
        log.undo(second.number)


def test_a_write_that_is_cut_short_anywhere_loses_only_itself(tmp_path):
    log, file = LabelLog(tmp_path), tmp_path / LABEL_EDITS
    log.add({"a": "x"}.copy)
    before = file.stat().st_size
    log.add({"b": "a long label, which leaves a rest behind"}.copy)
    whole = file.read_bytes()
    for end in (*range(before, len(whole), 9), len(whole) - 1):
        file.write_bytes(whole[:end])
        log = LabelLog(tmp_path)
        assert log.labels() == {"a": "x"}
        log.add({"c": "y"}.copy)
        assert LabelLog(tmp_path).labels() == log.labels() == {"a": "x", "c": "y"}


def test_threads_and_a_process_write_in_turn(tmp_path):
    shared = LabelLog(tmp_path)

    def count_up(log):
        for _ in range(20):
            log.add(lambda: {"a": str(int(log.labels().get("a", 0)) + 1)})

    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with ThreadPoolExecutor() as pool:
            list(pool.map(count_up, [shared, shared, LabelLog(tmp_path)]))
    assert shared.labels() == {"a": "80"} and [edit.number for edit in shared.edits()] == list(range(1, 81))


def test_forgetting_leaves_no_trace_and_reaches_open_logs(tmp_path):
    log = LabelLog(tmp_path)
    for labels in ({"gone": "secret", "b": "x"}, {"gone": "y"}, {"gone": "z"}):
        log.add(labels.copy)
    log.undo()
    LabelLog(tmp_path).forget({"gone"})
    assert not any(word in (tmp_path / LABEL_EDITS).read_text() for word in ("gone", "secret"))
    assert log.labels() == {"b": "x"} and log.add({"c": "x"}.copy).number == 4


def test_a_damaged_or_newer_log_is_refused_and_left_as_it_is(tmp_path):
    LabelLog(tmp_path).add({"a": "x"}.copy)
    header, edit = (file := tmp_path / LABEL_EDITS).read_text().splitlines(keepends=True)
    newer = json.dumps(json.loads(header) | {"format_version": 99}) + "\n"
    for text, words in ((header + edit[9:] + edit, "damaged"), (newer + edit, "Upgrade")):
        file.write_text(text)
        with pytest.raises(LookalikeError, match=words):
            LabelLog(tmp_path).add({"b": "x"}.copy)
        assert file.read_text() == text
