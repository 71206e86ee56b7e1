"""Keeps a process's masker up with users' credentials, which another process may have been given."""

from perdure.safety.masking import Masker
from perdure.settings.live import LiveSettings
from perdure.store import users
from perdure.store.database import Store


async def fresh_masker(store: Store, settings: LiveSettings, user: str) -> Masker:
    """For text from outside. It also renews what `masker_for` gives."""
    settings.learn_credentials(user, (await store.glance(users.credentials_of, user)).values())
    return settings.masker_for(user)
