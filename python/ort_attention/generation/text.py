"""The tokenizer, chat template and end tokens in a model's folder."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers

from ort_attention.errors import InputError
from ort_attention.files.text import read_json, read_text


def find_tokenizer(model_path: Path) -> Path:
    """The folder with tokenizer.json: the model's, or the one above, as Hub repositories keep models in onnx/."""
    folder = model_path if model_path.is_dir() else model_path.absolute().parent
    for candidate in (folder, folder.parent) if folder.name == "onnx" else (folder,):
        if (candidate / "tokenizer.json").is_file():
            return candidate
    raise InputError(f"'{folder}' has no tokenizer.json; name a folder that has with --tokenizer")


def start_tokens(folder: Path) -> list[int]:
    """What the decoder of an encoder-decoder begins with."""
    folders = (folder.absolute().parent, folder) if folder.name == "onnx" else (folder,)
    paths = [each / name for name in ("config.json", "generation_config.json") for each in folders]
    config = {key: v for path in paths if path.is_file() for key, v in read_json(path).items() if v is not None}
    if "decoder_start_token_id" not in config:
        raise InputError(f"'{folder}' has no config.json with a decoder_start_token_id")
    keys = [key for key in ("decoder_start_token_id", "forced_bos_token_id") if key in config]
    return [_token_id(config[key], f"the {key} in '{folder}'") for key in keys]


def _token_id(value: object, subject: str) -> int:
    """Tools that rewrite JSON turn 7 into 7.0 or "7"."""
    if not re.fullmatch(r"-?[0-9]{1,12}(\.0*)?", text := str(value).strip()):
        raise InputError(f"{subject} must be a whole number, but is {value!r}")
    return int(float(text))


class Text:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        content = read_text(path)
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(content)
            if hasattr(tokenizer, "compile"):  # from tokenizers 1.0
                tokenizer.truncation = tokenizer.padding = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_truncation()
                tokenizer.no_padding()
        except Exception as error:  # the library raises bare Exceptions
            raise InputError(f"'{path}' is not a tokenizer: {error}") from error
        self._tokenizer = tokenizer
        self._folder = folder
        self._config = self._optional("special_tokens_map.json") | self._optional("tokenizer_config.json")

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self._folder / name) if (self._folder / name).is_file() else {}

    def encode(self, text: str, *, chat: bool = False, system: str | None = None) -> list[int]:
        """With `chat`, and if the folder has a chat template, the text is a user's message."""
        template = self._template() if chat else None
        if template is not None:
            messages = [{"role": "system", "content": system}] if system else []
            text = self._render(template, [*messages, {"role": "user", "content": text}])
        elif system:
            raise InputError("a system message needs a chat template")
        text = text.encode(errors="replace").decode()  # a terminal can pass bytes that are no UTF-8
        return list(self._tokenizer.encode(text, add_special_tokens=template is None).ids)

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Yields text as tokens arrive. A character that spans several tokens waits for its last."""
        # Tokens are decoded after those last shown, since some tokenizers drop the space before a first word.
        shown, waiting, piece = list(prompt), [], ""
        for token in tokens:
            waiting.append(token)
            text = self._tokenizer.decode(shown + waiting)
            piece = text[len(self._tokenizer.decode(shown)) :]
            if piece and not text.endswith("\ufffd"):
                yield piece
                shown, waiting, piece = waiting, [], ""
        yield piece

    def end_tokens(self) -> set[int]:
        configs = [self._optional("generation_config.json"), self._optional("config.json")]
        found = [self._tokenizer.token_to_id(self._special_tokens().get("eos_token", ""))]
        for config in (*configs, self._optional("genai_config.json").get("model")):
            value = config.get("eos_token_id") if isinstance(config, dict) else None
            found += value if isinstance(value, list) else [value]
        return {_token_id(token, f"an eos_token_id in '{self._folder}'") for token in found if token is not None}

    def _special_tokens(self) -> dict[str, str]:
        entries = {name: value for name, value in self._config.items() if name.endswith("_token")}
        contents = {name: value.get("content") if isinstance(value, dict) else value for name, value in entries.items()}
        return {name: content for name, content in contents.items() if isinstance(content, str)}

    def _template(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").is_file():
            return read_text(path)
        template = self._config.get("chat_template") or self._optional("chat_template.json").get("chat_template")
        if isinstance(template, list):
            template = next((entry.get("template") for entry in template if entry.get("name") == "default"), None)
        return template if isinstance(template, str) else None

    def _render(self, template: str, messages: list[dict[str, str]]) -> str:
        # The template is code from whoever made the model.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        # transformers has a tag that only marks the assistant's part for training.
        template = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", template)
        try:
            compiled = environment.from_string(template)
            return compiled.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True, **self._special_tokens()
            )
        except Exception as error:
            raise InputError(f"the chat template in '{self._folder}' fails ({error}); --raw goes without it") from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
