"""Changes one value in config.yaml, and leaves the user's comments and layout alone."""

import json

import yaml

from perdure.home import Home, write_privately
from perdure.settings.loading import compose_config, read_text


def set_in_config(home: Home, name: str, value: str) -> None:
    text = read_text(home.config)
    root = compose_config(text, home.config)
    entry = f"{name}: {json.dumps(value, ensure_ascii=False)}"
    newline = "\r\n" if "\r\n" in text else "\n"
    if root is None:
        text += f"{newline * (text[-1:] not in ('', chr(10)))}{entry}{newline}"
    elif found := [(key, node) for key, node in root.value if str(key.value).lower() == name]:
        key, node = found[0]
        old = text[key.start_mark.index : node.end_mark.index].rstrip()
        text = text[: key.start_mark.index] + entry + text[key.start_mark.index + len(old) :]
    else:
        first: yaml.Node = root.value[0][0] if root.value else root
        at = first.start_mark.index + (not root.value)
        separator = ", " if root.flow_style else newline + " " * first.start_mark.column
        text = text[:at] + entry + separator + text[at:]
    write_privately(home.config.resolve(), text)
