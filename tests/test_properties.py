"""Seeded property tests of the pure parts."""

import io
import json
import re
import time
from itertools import pairwise
from unittest.mock import patch

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from perdure.environments import text
from perdure.errors import ToolError
from perdure.models.apis.chat_stream import ChatStream
from perdure.models.draft import Draft
from perdure.models.markup import MarkupFilter
from perdure.preview import RESTART_NOTE, Preview
from perdure.tools.files import replace

documents = st.text("ab中\n", max_size=60)
line_ends = st.sampled_from(["\n", "\r\n", "\r"])


def pieces(data, whole):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(whole)), max_size=5)) | {0, len(whole)})
    return [(start, whole[start:end]) for start, end in pairwise(cuts)]


@given(documents, line_ends, st.integers(1, 5), st.integers(1, 12))
def test_pages_add_up_to_the_file(document, line_end, max_lines, max_characters):
    saved = document.replace("\n", line_end).encode("utf-8-sig")
    read, position = "", (1, 1)
    with patch.object(text, "_BLOCK", 7):
        while position:
            page = text.read_page(io.BytesIO(saved), text.PageRequest(*position, max_lines, max_characters))
            assert len(page.text) <= max_characters and page.text.count("\n") <= max_lines
            read, position = read + page.text, page.next
    assert read == document


@given(documents, st.sampled_from(["a", "^b", "中$", "^$", "ab+"]))
def test_search_finds_the_lines_that_a_plain_loop_would(document, pattern):
    search = text.Search(regex.compile(pattern, regex.MULTILINE), None, 1000, time.monotonic() + 600)
    with patch.object(text, "_BLOCK", 40):
        search.scan("f", io.BytesIO(document.encode()))
    assert search.found == [
        f"f:{n}: {line}" for n, line in enumerate(document.splitlines(), 1) if re.search(pattern, line)
    ]


def test_a_runaway_pattern_is_given_up():
    search = text.Search(regex.compile("(a|aa)+$"), None, 10, time.monotonic() + 0.5)
    with pytest.raises(ToolError, match="too long"):
        search.scan("f", io.BytesIO(b"a" * 200 + b"b"))


@given(documents, st.text("ab\n", min_size=1, max_size=3), st.text("x\n", max_size=4), line_ends)
def test_patching_commutes_with_changing_line_ends(document, old, new, line_end):
    document += "\n"
    patched, count = replace(document.replace("\n", line_end).encode(), old, new)
    assert (patched.decode(), count) == (
        document.replace(old, new).replace("\n", line_end),
        document.count(old),
    )


@given(st.lists(st.text("ab", max_size=8), max_size=3), st.text("ab", min_size=1, max_size=8), st.data())
def test_a_preview_ends_as_exactly_the_answer_whatever_was_retried_or_dropped(failed, answer, data):
    preview, shown = Preview(), ""
    for attempt in [*failed, answer]:
        for offset, piece in pieces(data, attempt):
            if data.draw(st.integers(0, 5)):
                shown += preview.add(1, offset, piece)
    shown += preview.finish(1, answer)
    assert shown.split(RESTART_NOTE)[-1] == answer
    if all(answer.startswith(attempt) for attempt in failed):
        assert shown == answer


@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=5), max_size=2), min_size=1, max_size=4),
    st.sampled_from(["counted", "zero", "absent"]),
    st.data(),
)
def test_tool_calls_are_reassembled_however_they_are_split_and_numbered(arguments, numbering, data):
    draft = Draft(MarkupFilter(), print)
    stream = ChatStream(draft)

    def send(number, **fragment):
        index = {"counted": {"index": number}, "zero": {"index": 0}, "absent": {}}[numbering]
        stream.take({"choices": [{"delta": {"tool_calls": [index | fragment]}}]})

    for number, each in enumerate(arguments):
        send(number, id=f"id{number}", function={"name": f"tool{number}"})
        for _, piece in pieces(data, json.dumps(each)):
            send(number, id="", function={"name": "", "arguments": piece})
    stream.take({"choices": [{"finish_reason": "stop"}]})
    built = [(call.name, json.loads(call.arguments)) for call in draft.finish().calls]
    assert built == [(f"tool{number}", each) for number, each in enumerate(arguments)]


MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "`", "```", "\n", "a", "<", "[TOOL", " "]


def filtered(parts, **options):
    markup = MarkupFilter(**options)
    for part in parts:
        markup.feed(part)
    markup.finish()
    return markup.visible


@given(st.lists(st.sampled_from(MARKUP), max_size=12).map("".join), st.booleans(), st.data())
def test_markup_is_filtered_the_same_however_it_is_split(whole, unopened, data):
    split = filtered([piece for _, piece in pieces(data, whole)], unopened_thinking=unopened)
    assert split == filtered([whole], unopened_thinking=unopened)
    assert "`" in whole or " <" in split or not any(tag in split for tag in MARKUP[:3])


def test_tags_in_code_are_left_alone():
    text = "Use `<think>` or\n```\n<tool_call>x</think>\n```\nif a < b."
    assert filtered(text) == text
