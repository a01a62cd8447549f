"""Downloads of pretrained models from the Hugging Face Hub, at pinned revisions."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils import logging

from compro_cli.errors import ComproError

WEIGHTS_FILE = "model.safetensors"


def download_model(model_id: str, revision: str, extra_files: tuple[str, ...] = ()) -> Path:
    """Return the cached directory with the configuration, weights and `extra_files` of `model_id` at `revision`."""
    # One worker reuses the connection of the file listing. All files but the weights are small.
    file_names = ["config.json", WEIGHTS_FILE, *extra_files]
    with translate_hub_errors(model_id):
        return Path(snapshot_download(model_id, revision=revision, allow_patterns=file_names, max_workers=1))


@contextmanager
def translate_hub_errors(repository: str) -> Iterator[None]:
    """Raise ComproError if the body fails to load `repository`, and suppress transformers' loading messages."""
    # transformers reports every unused weight, such as those of SigLIP's text encoder.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except OSError as error:
        reason = str(error).splitlines()[0]
        raise ComproError(
            f"cannot load {repository}; the first use downloads it from huggingface.co. {reason}"
        ) from error
