"""Reads the chunks of a Chat Completions stream, however its server cuts them."""

import json
from typing import Any

from perdure.models.apis.base import Json
from perdure.models.draft import Draft, DraftCall, Ending
from perdure.models.failures import Failure, ModelError
from perdure.schemas.messages import Usage

_ENDINGS: dict[str, Ending] = {
    "length": "cut off",
    "content_filter": "filtered",
    "sensitive": "filtered",
    "model_context_window_exceeded": "overflow",
    "model_length": "overflow",
}
_BROKEN_ENDINGS = ("error", "network_error", "insufficient_system_resource")
_TEXT_OF_DETAIL = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ChatStream:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._latest_at: dict[int | None, DraftCall] = {}

    def take(self, chunk: Json) -> None:
        draft, choice = self._draft, (chunk.get("choices") or [{}])[0]
        if usage := chunk.get("usage") or choice.get("usage"):
            draft.usage = _usage(usage)
        delta = choice.get("delta") or {}
        for name in ("reasoning_content", "reasoning"):
            if delta.get(name):
                draft.reasoning, draft.reasoning_field = draft.reasoning + delta[name], name
                break
        for detail in delta.get("reasoning_details") or ():
            self._take_detail(detail)
        self._take_content(delta.get("content") or delta.get("refusal") or "")
        for fragment in delta.get("tool_calls") or ():
            self._take_call(fragment)
        if reason := choice.get("finish_reason"):
            if reason in _BROKEN_ENDINGS:
                raise ModelError(Failure.OUTAGE, f"The provider broke off its reply ({reason}).")
            draft.ending = _ENDINGS.get(reason, "complete")

    def _take_content(self, content: Any) -> None:
        parts: list[Json] = [{"text": content}] if isinstance(content, str) else content  # Mistral's form.
        for part in parts:
            self._draft.reasoning += "".join(each.get("text", "") for each in part.get("thinking") or ())
            if part.get("text"):
                self._draft.add_text(part["text"])

    def _take_detail(self, detail: Json) -> None:
        """OpenRouter streams a block in fragments, and its signature holds only for the whole."""
        sealed, name = self._draft.sealed, _TEXT_OF_DETAIL.get(detail.get("type", ""))
        last = sealed[-1] if sealed else {}
        same_block = all(last.get(key) == detail.get(key) for key in ("type", "index")) and not last.get(
            "signature"
        )
        if name and same_block:
            text = (last.get(name) or "") + (detail.get(name) or "")
            last.update({key: value for key, value in detail.items() if value}, **{name: text})
        else:
            sealed.append(dict(detail))

    def _take_call(self, fragment: Json) -> None:
        index, function = fragment.get("index"), fragment.get("function") or {}
        call_id, name, arguments = (
            fragment.get("id") or "",
            function.get("name") or "",
            function.get("arguments"),
        )
        arguments = (
            arguments if isinstance(arguments, str) else "" if arguments is None else json.dumps(arguments)
        )
        call = self._latest_at.get(index)
        if call is None or _begins_another(call, call_id, name, arguments):
            previous, call = call, self._draft.add_call()
            self._latest_at[index] = call
            name = name or (previous.name if previous else "")
        call.id, call.name = call.id or call_id, call.name or name
        call.arguments += arguments
        call.extra = fragment.get("extra_content") or call.extra


def _begins_another(call: DraftCall, call_id: str, name: str, arguments: str) -> bool:
    """Some servers give every call index 0, or none."""
    if name and ((call_id and call.id and call_id != call.id) or (call.name and name != call.name)):
        return True
    if not (arguments.lstrip().startswith("{") or name) or not call.arguments.rstrip().endswith("}"):
        return False
    if not arguments.strip() and call_id in ("", call.id) and call.id:
        return False  # A closing fragment that repeats the name.
    try:
        json.loads(call.arguments)
    except (ValueError, RecursionError):
        return False
    return True


def _usage(usage: Json) -> Usage:
    details = usage.get("prompt_tokens_details") or {}
    prompt, completion = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    cost = usage.get("cost")  # OpenRouter's.
    return Usage(
        prompt_tokens=prompt,
        # Gemini counts thinking in the total alone, and bills it as output.
        completion_tokens=max(completion, (usage.get("total_tokens") or 0) - prompt),
        cached_tokens=details.get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")
        or usage.get("cached_tokens")
        or 0,
        cache_write_tokens=details.get("cache_write_tokens")
        or details.get("cache_creation_input_tokens")
        or 0,
        cost=cost if isinstance(cost, int | float) and cost > 0 else None,
    )
