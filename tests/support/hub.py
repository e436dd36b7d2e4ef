"""Public models from Hugging Face."""

import huggingface_hub
import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError


def fetch(repository, name):
    """Only a failed connection or the hub's refusal skips the test."""
    try:
        return huggingface_hub.hf_hub_download(repository, name)
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")
