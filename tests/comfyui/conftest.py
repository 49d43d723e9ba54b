"""These tests run in a real ComfyUI, which has to be importable before they are collected."""

import atexit
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from testbed import comfyui

BASE_DIRECTORY = Path(tempfile.mkdtemp(prefix="comfyui-"))
atexit.register(shutil.rmtree, BASE_DIRECTORY, ignore_errors=True)
comfyui.import_comfyui(BASE_DIRECTORY)


@pytest.fixture(scope="session", autouse=True)
def base_directory():
    from testbed.model_files import write_models

    write_models(BASE_DIRECTORY / "models")
    comfyui.load_node_classes()
    return BASE_DIRECTORY


@pytest.fixture(autouse=True)
def inference_mode():
    """The server runs nodes in inference mode."""
    with torch.inference_mode():
        yield


@pytest.fixture(params=["faithful", "fast"])
def mode(request):
    return request.param


@pytest.fixture
def get_status_messages(caplog):
    caplog.set_level("INFO")
    return lambda: [
        message.removeprefix("FouriScale: ")
        for message in caplog.messages
        if message.startswith("FouriScale: ")
    ]
