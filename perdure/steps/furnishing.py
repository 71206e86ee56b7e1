"""Finishes, on its own host, the beginning of a session that was accepted on another."""

import asyncio
from pathlib import Path

from sqlalchemy import Connection

from perdure import prompt
from perdure.context.conversation import Conversation
from perdure.safety import context_files
from perdure.schemas.control import ModelStep
from perdure.steps.scene import Scene
from perdure.store import contexts


def is_needed(conversation: Conversation) -> bool:
    return prompt.UNREAD_PROJECT in conversation.system


async def furnish(scene: Scene) -> ModelStep:
    home, workspace = scene.hosts.home, scene.session.workspace
    await scene.library.sync()  # The prompt may name a skill whose files this home has yet to get.
    files = await asyncio.to_thread(context_files.load, home.path, Path(workspace.path))
    project = scene.masker.mask(prompt.of_project(files))

    def fill_in(db: Connection) -> None:
        if scene.replace_context(db, scene.conversation.context):
            whole = contexts.prompt_of(db, scene.key.session).replace(prompt.UNREAD_PROJECT, project, 1)
            contexts.set_prompt(db, scene.key.session, whole.replace(prompt.UNREAD_PROJECT, ""))

    await scene.store.write(fill_in)
    for problem in files.problems:
        scene.notify(problem)
    return scene.again()
