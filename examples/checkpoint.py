"""Finding a Llama-style checkpoint, and turning text into its tokens and back."""

import argparse
import contextlib
import importlib.util
import pathlib
from collections.abc import Callable
from typing import Protocol

from examples import llama
from examples.layers import Weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["*config.json", "*token*.json", "chat_template.jinja", "model*.safetensors"]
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
        from transformers import PreTrainedTokenizerFast

        # This class follows tokenizer.json, where AutoTokenizer may guess from the model's type.
        self._tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    def chat(self, system: str, prompt: str) -> list[int]:
        """A base model has no template, and continues the prompt alone."""
        from jinja2 import TemplateError

        if not self._tokenizer.chat_template:
            return self._tokenizer.encode(prompt)
        with contextlib.suppress(TemplateError, ValueError):  # Some refuse the system role.
            return self._apply_template(system=system, user=prompt)
        try:
            return self._apply_template(user=f"{system}\n\n{prompt}".lstrip())
        except (TemplateError, ValueError) as error:
            raise SystemExit(f"Cannot apply the chat template of --model: {error}") from None

    def _apply_template(self, **turns: str) -> list[int]:
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        return self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )

    def stream(self) -> Callable[[int], str]:
        """Holds text back while a character is incomplete."""
        from tokenizers.decoders import DecodeStream

        decoder = DecodeStream(skip_special_tokens=True)
        return lambda token: decoder.step(self._tokenizer.backend_tokenizer, token) or ""


def find(name: str) -> pathlib.Path:
    """Returns a local folder, or downloads a Hugging Face model and returns its folder."""
    for package in ("huggingface_hub", "jinja2", "safetensors", "transformers"):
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
