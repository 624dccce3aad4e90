"""Finding a Llama-style checkpoint, and turning text into its tokens and back."""

import argparse
import datetime
import importlib.util
import json
import pathlib
from collections.abc import Callable
from typing import Protocol

from examples import llama
from examples.layers import Weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer*.json", "chat_template.jinja", "model*.safetensors"]
SYSTEM = "You are a helpful assistant."


class Tokenizer(Protocol):
    """What the examples need of a tokenizer."""

    def chat(self, system: str, prompt: str) -> list[int]:
        """Returns the tokens of a conversation, up to where the answer starts."""

    def stream(self) -> Callable[[int], str]:
        """Returns a function from each token of one answer to the text that it completes."""


class Bytes:
    """Stands in for a tokenizer when the weights are random."""

    def chat(self, system: str, prompt: str) -> list[int]:
        """Makes each byte a token."""
        return list(f"{system}\n{prompt}".encode())

    def stream(self) -> Callable[[int], str]:
        """Shows token ids."""
        return "{} ".format


class Pretrained:
    """A checkpoint's own tokenizer and chat template."""

    def __init__(self, folder: pathlib.Path) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        settings, template = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        self._fields = json.loads(settings.read_bytes()) if settings.exists() else {}
        if template.exists():
            self._fields["chat_template"] = template.read_text("utf-8")

    def chat(self, system: str, prompt: str) -> list[int]:
        """A base model has no template, and continues the prompt alone."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        if not isinstance(template := self._fields.get("chat_template"), str):
            return self._tokenizer.encode(prompt).ids
        marks = {
            name: mark["content"] if isinstance(mark, dict) else mark
            for name, mark in self._fields.items()
            if name.endswith("_token")
        }
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        text = jinja.from_string(template, marks).render(
            messages=[{"role": "system", "content": system}, {"role": "user", "content": prompt}],
            add_generation_prompt=True,
            strftime_now=datetime.datetime.now().strftime,
        )
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def stream(self) -> Callable[[int], str]:
        """Holds text back while a character is incomplete."""
        from tokenizers.decoders import DecodeStream

        decoder = DecodeStream(skip_special_tokens=True)
        return lambda token: decoder.step(self._tokenizer, token) or ""


def find(name: str) -> pathlib.Path:
    """Returns a local folder, or downloads a Hugging Face model and returns its folder."""
    for package in ("huggingface_hub", "jinja2", "safetensors", "tokenizers"):
        if not importlib.util.find_spec(package):
            raise SystemExit(
                f'{package} is missing. Run pip install ".[examples]", or use --random-weights.'
            )
    import huggingface_hub

    folder = pathlib.Path(name)
    if not folder.is_dir():
        try:
            folder = pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
        except Exception as error:
            raise SystemExit(
                f"Cannot get {name}: {error}\nOffline, use --random-weights."
            ) from None
    needed = ("config.json", "tokenizer.json", "model*.safetensors")
    if missing := [file for file in needed if not any(folder.glob(file))]:
        raise SystemExit(f"--model {name} lacks {', '.join(missing)}.")
    return folder


def positive(text: str) -> int:
    """Parses a flag that counts something."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `from_arguments` reads."""
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or a local folder")
    parser.add_argument("--random-weights", action="store_true", help="print token ids, offline")


def from_arguments(args: argparse.Namespace) -> tuple[llama.Config, Weights, Tokenizer]:
    """Returns the model that the command line asks for."""
    if args.random_weights:
        return llama.Config(), llama.random_weights(llama.Config()), Bytes()
    folder = find(args.model)
    return *llama.load(folder), Pretrained(folder)
