"""The search attribute that tells Temporal's UI what a session is doing."""

from typing import Literal

from temporalio import workflow
from temporalio.common import SearchAttributeKey

from perdure.schemas.control import Attribute

_STATE = SearchAttributeKey.for_keyword(Attribute.STATE.value)


def set_state(state: Literal["working", "waiting", "idle"]) -> None:
    # Absent where the server would not register our search attributes.
    if workflow.info().typed_search_attributes.get(_STATE) not in (None, state):
        workflow.upsert_search_attributes([_STATE.value_set(state)])
