"""The installed pack: import layering, packaging, and side effects on ComfyUI."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from support.dtwsr import write_test_images

ROOT = Path(__file__).parents[1]
COMFYUI_MODULES = {"comfy", "comfy_api", "folder_paths", "nodes", "server"}
IGNORE_PATTERNS = shutil.ignore_patterns(
    ".*", "__pycache__", "output", "runs", "tests", "testbed", "docs"
)

# Runs in a fresh interpreter, where only what ComfyUI brings can be imported.
ISOLATION_SCRIPT = """
import asyncio, inspect, sys
sys.modules.update(dict.fromkeys("pywt pyvips OpenImageIO dtwsr_core fouriscale_core".split()))
sys.path.insert(0, sys.argv[1])
import comfy.cli_args
comfy.cli_args.args.cpu = True
import nodes, torch, comfy.samplers, comfy.ldm.modules.diffusionmodules.openaimodel

def snapshot_definitions():
    modules = [m for name, m in sys.modules.items() if name.startswith(("comfy.", "torch.nn"))]
    classes = [c for m in modules for c in vars(m).values() if type(c) is type]
    return {(id(o), k): v for o in modules + classes for k, v in vars(o).items()
            if inspect.isfunction(v) or type(v) is type}

def reject_connections(event, args):
    assert event != "socket.connect", args

before, path, seed = snapshot_definitions(), list(sys.path), torch.get_rng_state()
sys.addaudithook(reject_connections)
assert asyncio.run(nodes.load_custom_node(sys.argv[2]))
node_classes = nodes.NODE_CLASS_MAPPINGS
upscaler = node_classes["DTWSRUpscale"]
image, _ = upscaler.execute(torch.ones(1, 8, 8, 3), "auto", 8.0, 1.0, 0, False).args
assert image.shape == (1, 64, 64, 3)
assert {"FouriScaleModelPatch", "LowPassMaskPreview"} <= node_classes.keys()
after = snapshot_definitions()
assert all(after[key] is value for key, value in before.items())
assert sys.path == path and torch.equal(torch.get_rng_state(), seed)
assert not any(".training" in name for name in sys.modules if "my pack" in name)
"""


def iterate_imports(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                if node.level >= len(path.relative_to(ROOT).parts):
                    yield "outside"
                elif not node.level:
                    yield node.module.partition(".")[0]


@pytest.mark.parametrize("core", ["dtwsr_core", "fouriscale_core"])
def test_core_imports_neither_comfyui_nor_the_other_core(core):
    used = set(iterate_imports(core))
    assert "torch" in used
    assert not used & {*COMFYUI_MODULES, "outside", "testbed", "dtwsr_core", "fouriscale_core"}


def test_pack_runs_offline_under_any_directory_name_without_modifying_comfyui(tmp_path):
    pack = shutil.copytree(ROOT, tmp_path / "my pack-v1.2 é", ignore=IGNORE_PATTERNS)
    command = [sys.executable, "-c", ISOLATION_SCRIPT, os.environ["COMFYUI_DIR"], pack]
    subprocess.run(command, cwd=tmp_path, check=True)


@pytest.mark.network
def test_pip_install_from_git_provides_the_command_and_both_cores(tmp_path):
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=IGNORE_PATTERNS)
    shutil.copy(ROOT / ".gitignore", checkout)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in ["init", "-q"], ["add", "."], ["commit", "-qm", "All"]:
        subprocess.run([*git, *arguments], cwd=checkout, check=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    package, site = f"git+{checkout.as_uri()}", tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, package], check=True)
    assert {path.name for path in site.glob("*") if "-" not in path.name} == {
        "bin",
        "dtwsr_core",
        "fouriscale_core",
    }

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "check": True}
    write_test_images(tmp_path / "photos", 1, 16)
    subprocess.run([site / "bin/dtwsr", "upscale", "photos"], **options)
    assert Image.open(tmp_path / "upscaled/0.png").size == (64, 64)
    subprocess.run([sys.executable, "-c", "import fouriscale_core"], **options)
