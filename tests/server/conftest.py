import subprocess
import sys

import av
import pytest
from PIL import Image
from skimage import data

from testbed.browser import open_frontend
from testbed.comfyui import ROOT
from testbed.server import start_server

WRITE_MODELS_SCRIPT = """
import sys, pathlib, testbed.comfyui
testbed.comfyui.import_comfyui()
import testbed.model_files
testbed.model_files.write_models(pathlib.Path(sys.argv[1]))
"""


def write_video(path, image, frame_count=2):
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", rate=12, width=image.width, height=image.height)
        for _ in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("server")
    subprocess.run(
        [sys.executable, "-c", WRITE_MODELS_SCRIPT, base / "models"], cwd=ROOT, check=True
    )
    (base / "input").mkdir()
    image = Image.fromarray(data.rocket()).resize((96, 64))
    image.save(base / "input/example.png")
    write_video(base / "input/example.mp4", image)
    with start_server(base, "--cpu") as server:
        yield server


@pytest.fixture(scope="module")
def page(server):
    """Not session-scoped: Playwright's event loop would break other modules' `asyncio.run`."""
    with open_frontend(server) as page:
        yield page
