"""Serialization of a run's JSON Lines files.

records.jsonl holds each raw response with the last message of its prompt, and prefixes.jsonl the earlier
messages, which records share. calibration.jsonl holds the responses that calibration used. samples.jsonl
holds the split, so that a run can be scored without its data or its benchmark file.
"""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.files import read_json_lines, write_json_lines
from harness.core.protocols import Answer, JsonDict, Message, TokenLogprobs, TokenUsage
from harness.core.serialization import from_json
from harness.data.split import Split
from harness.storage.manifest import Provenance, SplitIdentity, translate_corrupt_run_errors
from harness.storage.migrations import parse_stored_probabilities
from harness.tasks.gold import GoldLabels

SAMPLES_FILENAME = "samples.jsonl"
RECORDS_FILENAME = "records.jsonl"
PREFIXES_FILENAME = "prefixes.jsonl"
CALIBRATION_FILENAME = "calibration.jsonl"
STORED_KEY_LENGTH = 16  # a record stores this many leading characters of its request key
_KEY_FIELD_START = b'"key":"'
# The key is the last field of a line, and the id is the first.
_KEY_FIELD_LENGTH = len(_KEY_FIELD_START) + STORED_KEY_LENGTH + len('"}\n')
_UNESCAPED_ID_PATTERN = re.compile(rb'\{"id":"([^"\\]*)"')  # does not match an id with an escape sequence

PrefixIndices = dict[tuple[tuple[str, str], ...], int]  # (role, content) pairs -> line of prefixes.jsonl
PromptsBySample = dict[tuple[str, str], list[Message]]  # by task and sample id


class ResponseRecord(NamedTuple):
    """One task of one sample. Records with equal keys repeat the response and the cost of one request."""

    task: str
    row: int
    response: Answer | None  # None if the request failed or was not sent
    messages: Sequence[Message] = ()
    request_key: str = ""
    is_first_stage: bool = False  # True for the first model of a cascade


@dataclass(frozen=True)
class PredictorOutput:
    """A predictor's records for one split, with the metadata that the run stores."""

    records: Iterable[ResponseRecord]
    provenance: Provenance
    snapshot: str | None = None  # the server's name for the model version that gave every response
    calibration_records: Iterable[ResponseRecord] = ()
    is_calibration_pending: bool = False
    problem: str | None = None  # why the received responses cannot be used
    first_stage_snapshot: str | None = None  # the `snapshot` of a cascade's first model

    @property
    def final_records(self) -> Iterable[ResponseRecord]:
        """`records`, or none if `is_calibration_pending`, since calibration can change their labels."""
        return () if self.is_calibration_pending else self.records


def serialize_record(split: Split, record: ResponseRecord, prefixes: PrefixIndices) -> JsonDict:
    """Return the line of records.jsonl for `record`, and add its prefix to `prefixes` if it is new."""
    task, row, response, messages, key, is_first_stage = record
    gold = split.kinds[task].format_label(split.gold[task].labels[row])
    line: JsonDict = {"id": split.ids[row], "task": task, "gold": gold, **_serialize_response(response)}
    if is_first_stage:
        line["first"] = True
    if messages:
        prefix = tuple((message["role"], message["content"]) for message in messages[:-1])
        line["prefix"] = prefixes.setdefault(prefix, len(prefixes))
        line["prompt"] = messages[-1]["content"]
        line["key"] = key[:STORED_KEY_LENGTH]
    return line


def serialize_calibration_record(record: ResponseRecord) -> JsonDict:
    return {
        "task": record.task,
        **_serialize_response(record.response),
        "key": record.request_key[:STORED_KEY_LENGTH],
    }


def _serialize_response(response: Answer | None) -> JsonDict:
    if response is None:
        return {"answer": None, "finish": "failed"}
    fields = {
        "answer": response.text,
        "finish": response.finish,
        "usage": response.usage and response.usage._asdict(),
        "cost": response.cost,
        "probabilities": response.probabilities,
        "model": response.model,
    }
    return fields | {"tokens": response.tokens} if response.tokens else fields


def deserialize_record_response(line: JsonDict, snapshot: str | None = None) -> Answer | None:
    """Return the response in `line`, or None. `snapshot` is the model of a format-1 line, which has none."""
    if line["answer"] is None:
        return None
    return deserialize_response(
        line["answer"],
        line["finish"],
        line["usage"] and line["usage"].values(),
        line["probabilities"],
        line.get("model", snapshot),
        line["cost"],
        line.get("tokens"),
    )


def deserialize_response(
    text: str,
    finish: Any,
    usage: Iterable[Any] | None,
    probabilities: Any,
    model: str | None,
    cost: Any,
    tokens: Any = None,
) -> Answer:
    """Return an `Answer` from the JSON values of its fields."""
    return Answer(
        text,
        finish,
        TokenUsage(*map(int, usage)) if usage else None,
        None if probabilities is None else parse_stored_probabilities(probabilities),
        model,
        None if cost is None else float(cost),
        tokens and [TokenLogprobs(*token) for token in tokens],
    )


def iter_stored_records(run_directory: Path) -> Iterator[tuple[str, str, Answer | None, bool, int, str]]:
    """Yield each record's sample id, task, response, `is_first_stage`, prefix index (or -1) and request key.

    Parsing the prompts would take most of a leaderboard's time. So a line in the layout of
    `serialize_record` is split at its quoted field names, which cannot occur inside a JSON string, and its
    prompt is skipped. The remaining fragments repeat across lines and runs, so their parses are cached.
    """
    with (run_directory / RECORDS_FILENAME).open("rb") as lines:
        for line in lines:
            head, _, tail = line.partition(b',"prefix":')
            if tail.endswith(b'"}\n') and tail[-_KEY_FIELD_LENGTH:].startswith(_KEY_FIELD_START):
                id_fragment, _, outcome_fragment = head.partition(b',"task":')
                prefix_index = int(tail[: tail.index(b",")])
                key = tail[-STORED_KEY_LENGTH - 3 : -3].decode()
                yield _parse_id(id_fragment), *_parse_outcome(outcome_fragment), prefix_index, key
            elif line.strip():
                fields = from_json(line)
                yield (
                    fields["id"],
                    *_deserialize_outcome(fields),
                    fields.get("prefix", -1),
                    fields.get("key", ""),
                )


@lru_cache(maxsize=20_000)
def _parse_id(fragment: bytes) -> str:
    return str(from_json(fragment + b"}")["id"])


@lru_cache(maxsize=4000)
def _parse_outcome(fragment: bytes) -> tuple[str, Answer | None, bool]:
    return _deserialize_outcome(from_json(b'{"task":' + fragment + b"}"))


def _deserialize_outcome(line: JsonDict) -> tuple[str, Answer | None, bool]:
    """Return the task, the response and `is_first_stage`."""
    return line["task"], deserialize_record_response(line), "first" in line


def iter_stored_responses(
    run_directory: Path, keys: Container[str] | None, snapshot: str | None
) -> Iterator[tuple[str, Answer]]:
    """Yield the key and the response of each record whose key is in `keys`, skipping corrupt lines.

    Keys have STORED_KEY_LENGTH characters, and `keys=None` selects every record. `snapshot` is the model of
    format-1 records, which name none.
    """
    for file in (run_directory / RECORDS_FILENAME, run_directory / CALIBRATION_FILENAME):
        if not file.is_file():
            continue
        with file.open("rb") as lines:
            for line in lines:
                # Most lines do not match, and extracting the key is far faster than parsing the line.
                key = line.rpartition(_KEY_FIELD_START)[2][:STORED_KEY_LENGTH].decode(errors="replace")
                if keys is not None and key not in keys:
                    continue
                try:
                    response = deserialize_record_response(from_json(line), snapshot)
                except ValueError, LookupError, TypeError:
                    continue
                if response:
                    yield key, response


def read_prompts(path: Path, targets: Iterable[tuple[str, str]]) -> PromptsBySample:
    """Return the messages that were sent for each (task, sample id) in `targets`, if `path` stores any."""
    requested_targets = set(targets)
    if not requested_targets or not (path / PREFIXES_FILENAME).is_file():
        return {}
    with translate_corrupt_run_errors(path):
        prefixes = list(read_json_lines(path / PREFIXES_FILENAME))
        prompts: PromptsBySample = {}
        sample_ids = {sample_id for _, sample_id in requested_targets}
        for line in _iter_candidate_lines(path / RECORDS_FILENAME, sample_ids):
            target = line["task"], line["id"]
            if target in requested_targets and "prompt" in line:  # a trained model has no prompt
                prompts[target] = [*prefixes[line["prefix"]], {"role": "user", "content": line["prompt"]}]
        return prompts


def _iter_candidate_lines(file: Path, sample_ids: Container[str]) -> Iterator[JsonDict]:
    """Yield a superset of the lines of `sample_ids`. Lines with another unescaped id are not parsed."""
    with file.open("rb") as lines:
        for line in lines:
            id_match = _UNESCAPED_ID_PATTERN.match(line)
            is_candidate = id_match[1].decode() in sample_ids if id_match else bool(line.strip())
            if is_candidate:
                yield from_json(line)


def write_samples(run_directory: Path, split: Split) -> None:
    write_json_lines(run_directory / SAMPLES_FILENAME, _serialize_samples(split))


def _serialize_samples(split: Split) -> Iterator[JsonDict]:
    gold = {task: column.to_stored() for task, column in split.gold.items()}
    votes = {task: column.votes.to_stored() for task, column in split.gold.items() if column.votes}
    for row, sample_id in enumerate(split.ids):
        line: JsonDict = {"id": sample_id, "text": split.texts[row]}
        line["gold"] = {task: column[row] for task, column in gold.items()}
        if votes:
            line["votes"] = {task: column[row] for task, column in votes.items()}
        if split.context:
            line["context"] = split.get_row_context(row, split.context)
        if split.slices:
            line["slices"] = {name: column[row] for name, column in split.slices.items()}
        if split.row_numbers:
            line["row"] = split.row_numbers[row]
        if split.groups:
            line["group"] = split.groups[row]
        if split.original_texts:
            line["own_text"] = split.original_texts[row]
        yield line


def read_samples(run_directory: Path, identity: SplitIdentity) -> Split:
    """Return the run's split. Raise ValueError unless it has the fingerprint of `identity`."""
    columns: dict[str, list[Any]] = {}
    nested_columns: dict[str, dict[str, list[Any]]] = {"gold": {}, "votes": {}, "context": {}, "slices": {}}
    for line in read_json_lines(run_directory / SAMPLES_FILENAME):
        for name, value in line.items():
            if name in nested_columns:
                for key, cell in value.items():
                    nested_columns[name].setdefault(key, []).append(cell)
            else:
                columns.setdefault(name, []).append(value)
    split = Split(
        identity.benchmark,
        identity.split,
        ids=columns.get("id", []),
        texts=columns.get("text", []),
        gold={
            task: GoldLabels.from_stored(cells, nested_columns["votes"].get(task, ()))
            for task, cells in nested_columns["gold"].items()
        },
        context=nested_columns["context"],
        slices=nested_columns["slices"],
        groups=columns.get("group"),
        original_texts=columns.get("own_text"),
        limit=identity.limit,
        excluded_row_count=identity.left_out,
        row_numbers=columns.get("row"),
        key_source=identity.key_source,
    )
    if split.fingerprint != identity.fingerprint:
        raise ValueError(f"{SAMPLES_FILENAME} is truncated or was edited")
    return split
