"""A stand-in for a model's tokenizer: one token for each byte, in a vocabulary of the true size."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpumem.models.configs import ModelSpec, has_checkpoint
from pytest_gpumem.servers.media import media_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_OWN_FILES = ("*token*", "*process*", "chat_template*", "vocab*", "merges.txt")
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}: "
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% elif 'image' in part['type'] %}IMAGE{% elif 'video' in part['type'] %}VIDEO{% endif %}"
    "{% endfor %}{% endif %}\n{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_tokenizer(model: ModelSpec, config: PreTrainedConfig, folder: Path) -> None:
    """With the processor of its images or sound. A model in a folder keeps any that it has."""
    source = Path(str(model))
    if has_checkpoint(model) and (source / "tokenizer_config.json").exists():
        for file in {file for pattern in _OWN_FILES for file in source.glob(pattern)}:
            if file.is_file():
                shutil.copyfile(file, folder / file.name)
        return
    media, text = media_of(config), config.get_text_config(decoder=True)
    ids = {"<eos>": _end_of_text(config, text)} | media.tokens
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    settings |= {"pad_token": "<eos>", "bos_token": "<eos>", **media.tokenizer_settings}
    files = {
        "tokenizer.json": _tokenizer(text.vocab_size, ids, media.words),
        "tokenizer_config.json": settings,
        **media.files,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    template = _CHAT_TEMPLATE.replace("IMAGE", media.image).replace("VIDEO", media.video)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _end_of_text(config: PreTrainedConfig, text: PreTrainedConfig) -> int | None:
    given = getattr(config, "eos_token_id", None) or getattr(text, "eos_token_id", None)
    first = given[0] if isinstance(given, list) else given
    return first if first and first < text.vocab_size else None


def _tokenizer(size: int, special: dict[str, int | None], words: list[str]) -> dict[str, Any]:
    """A special token with no id takes a free one. `words` are further tokens of plain text."""
    from tokenizers.pre_tokenizers import ByteLevel

    by_id = {number: token for token, number in special.items() if number is not None}
    unplaced = [token for token, number in special.items() if number is None]
    named = [*sorted(ByteLevel.alphabet()), *unplaced, *words]
    if len(by_id) + len(named) > size or max(by_id, default=0) >= size:
        raise ValueError(
            f"a vocabulary of {size} is too small for the stand-in tokenizer; raise vocab_size, or "
            "pass skip_tokenizer_init=True and send token ids"
        )
    rest = iter(named)
    vocabulary = {by_id.get(n) or next(rest, None) or f"<{n}>": n for n in range(size)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": token in special, **flags}
            for token in sorted([*special, *words], key=vocabulary.__getitem__)
        ],
        "pre_tokenizer": bytewise | {"use_regex": False},
        "decoder": bytewise | {"use_regex": False},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
