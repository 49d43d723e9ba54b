"""Runs the code samples of README.md and docs/*.md."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from PIL import Image

from dtwsr_core import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(page, language):
    pattern = rf"^ *```{language}\n(.*?)^ *```"
    return re.findall(pattern, page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def find_commands(prefix_pattern):
    """Return what follows `prefix_pattern` on each shell line that starts with it."""
    blocks = [block for page in PAGES for block in find_code_blocks(page, "sh")]
    text = "".join(blocks).replace("\\\n", " ")
    commands = re.findall(rf"^ *(?:{prefix_pattern}) (.*)", text, re.MULTILINE)
    assert commands
    return [shlex.join(shlex.split(command, comments=True)) for command in commands]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_samples_run(page):
    namespace = {}
    for block in find_code_blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("command", find_commands(r"dtwsr|.* -m dtwsr_core"))
def test_dtwsr_commands_parse_and_the_quick_ones_run(command, monkeypatch):
    monkeypatch.setattr(cli, "parse_device", lambda name: torch.device("cpu"))
    arguments = shlex.split(command)
    args = cli.build_parser().parse_args(arguments)
    if arguments[0] == "upscale":
        size = max(args.width // 2, 16), 4
        for source in args.sources:
            path = source if source.suffix else source / "image.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.radial_gradient("L").resize(size).convert("RGB").save(path)
        assert cli.main(arguments) == 0
        assert args.output.is_file() or any(args.output.iterdir())
    elif arguments == ["info"]:
        assert cli.main(arguments) == 0


@pytest.mark.parametrize("command", find_commands(r"python3? scripts/run\.py"))
def test_launcher_commands_name_an_existing_module(command):
    name = command.split()[0]
    path = ROOT / name.replace(".", "/")
    assert (
        name in ("check", "demo")
        or path.with_suffix(".py").is_file()
        or (path / "__main__.py").is_file()
    )
