"""Chats as samples: each goes through the model's chat template, and only the assistant's tokens are targets."""

import contextlib
import json
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from steadystep.workloads.gpt.corpus.documents import checked_text
from steadystep.workloads.gpt.corpus.files import BadData, Format, os_errors_explained
from steadystep.workloads.gpt.corpus.finding import Corpus, find_corpus
from steadystep.workloads.gpt.corpus.pieces import Piece, read_records
from steadystep.workloads.gpt.corpus.records import Record
from steadystep.workloads.gpt.corpus.report import counted, report
from steadystep.workloads.gpt.corpus.split import Split, held_out_count
from steadystep.workloads.gpt.corpus.spool import Spool, SpooledChats
from steadystep.workloads.gpt.options import InputError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TYPECODE = "i"

Message = dict[str, Any]


def find_chats(places: Sequence[str], field: str | None) -> Corpus | None:
    """The corpus, if its records have `messages`, or a list in the field that is named."""
    with contextlib.suppress(InputError, BadData), os_errors_explained():
        found = find_corpus(places, field or "messages")
        corpus = Corpus(found.text_field, [file for file in found.files if file.format is not Format.TEXT])
        texts = [(file.path, "it has no chats") for file in found.files if file.format is Format.TEXT]
        corpus.passed_over = found.passed_over + texts
        for file in corpus.files:
            with contextlib.closing(read_records(Piece(file), corpus.text_field)) as records:
                for record in records:
                    if record.value is not None:
                        return corpus if not field or isinstance(record.value, list) else None
    return None


def split_chats(corpus: Corpus, tokenizer: Any, context: int) -> Split:
    """In a sample, a token that is not a target is stored as its complement, which is negative."""
    notes, ends = Counter[str](), array("q", [0])

    def encoded() -> Iterator[bytes]:
        for file in corpus.files:
            try:
                for record in read_records(Piece(file), corpus.text_field):
                    for sample in _samples(record, corpus.text_field, tokenizer, context, notes):
                        ends.append(ends[-1] + len(data := array(_TYPECODE, sample).tobytes()))
                        yield data
            except BadData as problem:
                raise problem.in_file(file.path) from None

    with os_errors_explained():
        spool = Spool(encoded())
    said = report(corpus, Counter())
    warnings = [note.format(counted(count, "chat")) for note, count in notes.items()]
    if (count := len(ends) - 1) < 2:
        raise InputError("; ".join([f"the data has {counted(count, 'chat')} to learn from, and needs 2", *warnings]))
    trained, every = count - held_out_count(count), SpooledChats(spool, ends)
    said.warnings.extend(warnings)
    held_out = [every[index] for index in range(trained, count)]
    return Split(SpooledChats(spool, ends[: trained + 1]), held_out, _TYPECODE, spool.digest(ends[trained]), said)


def _samples(record: Record, field: str, tokenizer: Any, context: int, notes: Counter[str]) -> list[list[int]]:
    try:
        messages = _messages(record.value, field)
        texts = _rendered(messages, tokenizer)
    except BadData as problem:
        raise BadData(str(problem), record.number, record.unit) from None
    spelled = json.dumps(messages, ensure_ascii=False, default=str)
    if any(token in spelled for token in tokenizer.all_special_tokens):  # it would end a turn, or begin one
        notes["passed over {} whose text spells one of the model's special tokens"] += 1
        return []
    whole = [_marked(text, answers, tokenizer) for text, answers in texts]
    samples = [one[: context + 1] for one in whole if any(token >= 0 for token in one[1 : context + 1])]
    if not whole:
        notes["passed over {} with no answer from the assistant"] += 1
    elif not samples:
        notes[f"passed over {{}} whose answer begins beyond --context {context}"] += 1
    elif any(len(one) > context + 1 for one in whole):
        notes[f"cut {{}} short at --context {context}"] += 1
    return samples


def _messages(value: Any, field: str) -> list[Message]:
    if isinstance(value, str):  # as a CSV file has it
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value or "null")
    if not isinstance(value, list | None):
        raise BadData(f"field {field!r} is {json.dumps(value, default=str):.40}, not a list of messages")
    messages = []
    for index, given in enumerate(value or []):
        name = f"{field}[{index}]"
        if not (isinstance(given, dict) and "role" in given):
            raise BadData(f'{name} is not a message, such as {{"role": "user", "content": "..."}}')
        message = {key: item for key, item in given.items() if item is not None}  # Parquet fills in what one lacks
        if (role := message.get("role")) not in _ROLES:
            raise BadData(f"{name}.role is {json.dumps(role, default=str):.40}, not one of {', '.join(_ROLES)}")
        content = message.get("content", "" if message.get("tool_calls") else None)
        messages.append(message | {"content": checked_text(content, f"{name}.content")})
    return messages


def _rendered(messages: list[Message], tokenizer: Any) -> list[tuple[str, list[range]]]:
    """Texts, each with where its answers are. There is one, unless the template rewrites answers that are past."""

    def render(count: int, *, prompt: bool) -> str:
        try:
            return str(tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=prompt))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadData(f"the model's chat template refuses it: {' '.join(str(error).split()):.200}") from None

    texts: list[tuple[str, list[range]]] = []
    for index in reversed(range(1, len(messages))):
        if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0:
            prompt, answered = render(index, prompt=True), render(index + 1, prompt=False)
            if not answered.startswith(prompt):
                raise BadData("the model's chat template writes an answer's prompt in two ways, so it has no one start")
            if not (texts and texts[-1][0].startswith(answered)):
                texts.append((answered, []))
            texts[-1][1].append(range(len(prompt), len(answered)))
    return texts[::-1]


def _marked(text: str, answers: list[range], tokenizer: Any) -> list[int]:
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return [
        token if any(start < answer.stop and answer.start < end for answer in answers) else ~token
        for token, (start, end) in zip(found["input_ids"], found["offset_mapping"], strict=True)
    ]
