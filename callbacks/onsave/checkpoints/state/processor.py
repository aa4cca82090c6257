"""The files of a tokenizer or processor."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onsave.base.files import files_in


class ProcessorFiles:
    """Serializing a large vocabulary takes a tenth of a second, so it is done once and the bytes are kept."""

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}
        self._of: tuple[Any, ...] | None = None

    def write(self, processor: Any, folder: Path) -> None:
        tokenizer = getattr(processor, "tokenizer", processor)
        features = ("chat_template", "special_tokens_map", "added_tokens_decoder", "padding_side", "model_max_length")
        signature = (id(processor), *(repr(getattr(tokenizer, name, None)) for name in features))
        if signature != self._of:
            with TemporaryDirectory() as scratch:
                processor.save_pretrained(scratch)
                self._files = {name: path.read_bytes() for name, path in files_in(Path(scratch)).items()}
            self._of = signature
        for name, content in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
